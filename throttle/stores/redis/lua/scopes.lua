-- No learning happens here. A scope has what Scope.encode gives, and a `log` of what its `state`
-- has yet to hear, numbered on from `folded`. A process plays that to the learner, and publishes
-- new gates. An entry is {'left', at, costs, reports}, {'resumed', at}, or {'heard', at, sent, reply,
-- the departure if it had none, whether it is a refusal}.

function builders.scopes()
  local scopes, timers, allowance = {}, use.timers, use.allowance
  local WHOLE_KEY, ACCEPTED, REFUSED, IDLE, MOST_SCOPES, MOST_REPORTED = 1, 0, 1, 3600, 1024, 16
  local MAX_PAUSE, PROBE_GROWTH, LONGEST_PROBE_GAP = 3600, 4, 86400
  local LONGEST_LOG = 32 -- entries, after which any process is asked to fold them
  local FOLD_WITHIN = 1 -- seconds, after which the process that had a reply is taken for dead

  local function time_of(scope)
    local at = (now - scope.origin) / 1e6
    if at >= scope.active_at then return at end
    scope.origin = now - floor(scope.active_at * 1e6 + 0.5)
    return scope.active_at
  end

  local function lasts_until(scope)
    return max(scope.active_at, scope.blocked_until, allowance.last_opening(scope.gates)) + IDLE
  end

  local function find(number)
    local timer = timers.get('scope', number)
    local scope = timer and timer[ABOUT]
    return scope and (now - scope.origin) / 1e6 < lasts_until(scope) and scope or nil
  end

  local function new(origin, gates)
    local scope = { born = origin, origin = origin, active_at = 0, blocked_until = 0, accepted = 0 }
    scope.sent, scope.gates, scope.state, scope.log, scope.folded = { [''] = 0 }, gates, '', {}, 0
    return scope
  end

  local function keep(number, scope)
    local timer, left = timers.get('scope', number), lasts_until(scope) - time_of(scope)
    hash.is_changed = true
    if timer and timer[ENDS] > now + left * 1e6 then
      timer[ABOUT] = scope
      return timers.update('scope', timer)
    end
    if not timers.pop('scope', number) and count_of('scope') >= MOST_SCOPES then
      timers.pop('scope', (select(2, timers.span('scope'))))
    end
    timers.add('scope', number, now, now + (floor(left / IDLE) + 2) * IDLE * 1e6, scope)
  end

  local function ask_to_fold(number, scope)
    hash.to_fold = hash.to_fold or {}
    hash.to_fold[number] = scope
  end

  -- Returns how many replies are yet to be folded, when the first came, and the last refusal.
  local function unfolded(scope)
    local count, first, refused_at = 0, nil, nil
    for _, entry in ipairs(scope.log) do
      if entry[1] == 'heard' then count, first = count + 1, first or entry[2] end
      if entry[6] then refused_at = entry[2] end
    end
    return count, first, refused_at
  end

  local function depart(number, scope, at, costs, reports)
    local sent = { [''] = scope.sent[''] + 1 }
    for unit, total in pairs(scope.sent) do sent[unit] = sent[unit] or total end
    for unit, cost in pairs(costs) do sent[unit] = (sent[unit] or 0) + cost end
    local flying = max(0, allowance.flying(scope.gates, at) - unfolded(scope))
    scope.sent, scope.active_at = sent, at
    allowance.spend(scope.gates, at, costs, reports)
    table.insert(scope.log, { 'left', at, costs, reports })
    if #scope.log >= LONGEST_LOG then ask_to_fold(number, scope) end
    return { number, scope.born, at, sent, flying, scope.accepted }
  end

  local function refusal_of(number, scope, take, ahead)
    local at, others = time_of(scope), {}
    for unit, cost in pairs(ahead) do others[unit], others[''] = cost, max(1, ahead.requests or 0) end
    local due, cause, name, cautious_due = scope.blocked_until, 'retry_after', '', 0
    local _, first, refused_at = unfolded(scope)
    if refused_at and due <= at then due, cause = refused_at + FOLD_WITHIN, 'backoff' end
    for _, gate in ipairs(scope.gates) do
      local own = allowance.due(gate, at, take.costs, others)
      if gate[1] == 'caution' then
        cautious_due = max(cautious_due, own)
      elseif own > due then
        due, cause, name = own, gate[1], gate[4] .. ' ' .. gate[5]
      end
    end
    local wait = floor((due - at) * 1e6 + 0.5)
    if wait <= 0 and take.is_patient then
      wait, cause = floor((cautious_due - at) * 1e6 + 0.5), 'caution'
    end
    if wait <= 0 then return nil end
    local max_pause, probe_in = scope.max_pause or MAX_PAUSE, 0
    local gap = min(PROBE_GROWTH * (scope.active_at - (scope.accepted_at or 0)), LONGEST_PROBE_GAP)
    local probe_at = scope.active_at + max(max_pause, take.waits_for_ever and 0 or gap)
    if take.reports and probe_at < due then
      probe_in = floor((probe_at - at) * 1e6 + 0.5)
      if probe_in <= 0 then return nil end
    end
    if first and at >= first + FOLD_WITHIN then ask_to_fold(number, scope) end
    local is_open = cause ~= 'retry_after' and (first or allowance.flying(scope.gates, at) > 0)
    local recheck, route = first and FOLD_WITHIN * 1e6 or probe_in, number == WHOLE_KEY and 0 or number
    return { min(wait, MAX_WAIT), 0, is_open and RUNNING_CALLS or TIME, recheck, cause, name, route, 0 }
  end

  function scopes.refusal(take, ahead)
    local longest, weight = nil, -math.huge
    for _, number in ipairs(take.scopes) do
      local scope = find(number)
      local refusal = scope and refusal_of(number, scope, take, ahead)
      local own = refusal and refusal[WAIT] - (refusal[CAUSE] == 'caution' and MAX_WAIT or 0)
      if own and own > weight then longest, weight = refusal, own end
    end
    return longest
  end

  function scopes.depart(take)
    local departures = {}
    for _, number in ipairs(take.scopes) do
      local scope = find(number)
      if not scope and number == WHOLE_KEY and take.reports then
        scope = new(now, cjson.decode(take.learns))
      end
      if scope then
        table.insert(departures, depart(number, scope, time_of(scope), take.costs, take.reports))
        keep(number, scope)
      end
    end
    return take.reports and departures
  end

  -- A reply is {scope, when that was born or false, outcome, costs, wait, whether it is worth a new
  -- scope, all of it as JSON, max_pause, when it left or false}.
  function scopes.hear(replies)
    for _, reply in ipairs(replies) do
      local number, born, outcome, costs, wait, is_telling, text, max_pause, left_at = unpack(reply)
      local scope = find(number) or (is_telling and new(now, {}))
      if scope and (not born or born == scope.born) then
        local at = time_of(scope)
        local left = not born and depart(number, scope, at, costs, true)
        scope.active_at, scope.accepted = at, scope.accepted + (outcome == ACCEPTED and 1 or 0)
        scope.max_pause = max_pause
        if outcome == ACCEPTED then
          scope.accepted_at = at
          if (scope.blocked_at or 0) + max_pause <= (left_at or at) + 1e-6 then
            scope.blocked_until = min(scope.blocked_until, at)
          end
        end
        if wait > 0 and at + wait > scope.blocked_until then
          scope.blocked_at, scope.blocked_until = at, at + wait
        end
        table.insert(scope.log, { 'heard', at, scope.sent, text, left, outcome == REFUSED })
        ask_to_fold(number, scope)
        keep(number, scope)
      end
    end
  end

  function scopes.publish(number, born, last, state, gates)
    local scope = find(number)
    if not scope or scope.born ~= born or last <= scope.folded then return false end
    local later = {}
    for index = last - scope.folded + 1, #scope.log do
      local entry = scope.log[index]
      if entry[1] == 'left' then allowance.spend(gates, entry[2], entry[3], entry[4]) end
      table.insert(later, entry)
    end
    scope.state, scope.gates, scope.log, scope.folded = state, gates, later, last
    keep(number, scope)
    return true
  end

  local function numbers(most)
    local found = {}
    for timer in timers.in_order('scope') do
      if #found < most then table.insert(found, timer[CALL]) else break end
    end
    return found
  end

  function scopes.resume()
    for _, number in ipairs(numbers(MOST_SCOPES)) do
      local scope = find(number)
      if scope then
        scope.blocked_until = min(scope.blocked_until, time_of(scope))
        table.insert(scope.log, { 'resumed', time_of(scope) })
        ask_to_fold(number, scope)
        keep(number, scope)
      end
    end
  end

  function scopes.rewind()
    for _, number in ipairs(numbers(MOST_SCOPES)) do
      if find(number) then keep(number, find(number)) end
    end
  end

  function scopes.report()
    local found = { find(WHOLE_KEY) }
    for _, number in ipairs(numbers(MOST_REPORTED)) do
      if number ~= WHOLE_KEY then found[#found + 1] = find(number) end
    end
    return found
  end

  function scopes.inherit(old)
    local gates, pacer = {}, old.pacer
    for _, quota in ipairs(old.beliefs) do
      local bucket = { quota.level, quota.at, quota.rate, quota.limit, false }
      if quota.rate == 0 then
        local rate = max(quota.limit, 1) / max(quota.longest, quota.window, 1)
        bucket = { max(quota.level, 0), quota.reset_at, rate, max(quota.limit - 1, 0), true }
      end
      table.insert(gates, { 'quota', bucket, false, quota.name, quota.unit, quota.average })
    end
    if pacer.plateau > 0 and pacer.rate > 0 then
      table.insert(gates, { 'pace', { 0, old.active_at, pacer.rate, 1, false }, false, '', '', 1 })
    end
    local scope = new(old.origin, gates)
    scope.active_at, scope.blocked_until = old.active_at + 0, pacer.blocked_until + 0
    local is_current = lasts_until(scope) > time_of(scope)
    if is_current and not timers.get('scope', WHOLE_KEY) then keep(WHOLE_KEY, scope) end
    return is_current
  end

  return scopes
end

