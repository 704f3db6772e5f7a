-- Feedback is {refused, retry_after, quotas}, already cut down to the sizes that are kept.

function builders.learner()
  local learner, timers, belief, pacer = {}, use.timers, use.belief, use.pacer
  local MOST_BELIEFS, FLIGHT, IDLE = 8, 30e6, 3600

  local function seconds(l)
    return (now - l.origin) / 1e6
  end

  local function add_to(totals, costs)
    for unit, cost in pairs(costs) do totals[unit] = (totals[unit] or 0) + cost end
    return totals
  end

  local function land(l, costs, is_unread)
    add_to(l.answered, costs)
    for _, b in ipairs(is_unread and l.beliefs or NONE) do
      b.least = b.least - belief.cost_of(b, costs, 1)
    end
  end

  function learner.new(id)
    local l = { id = id, origin = now, active_at = 0, pacer = pacer.new(), beliefs = {} }
    l.sent, l.answered = { [CALLS] = 0 }, { [CALLS] = 0 }
    return l
  end

  function learner.expiry(l)
    local latest = max(l.active_at, l.pacer.blocked_until, l.pacer.next_at)
    for _, b in ipairs(l.beliefs) do latest = max(latest, b.reset_at) end
    return l.origin + ceil((latest + IDLE) * 1e6)
  end

  function learner.advance(l)
    for flight in timers.pop_ended, 'flight' do land(l, flight[ABOUT], true) end
    return learner.expiry(l) > now
  end

  function learner.wait(l, costs, ahead)
    local at, flying = seconds(l), count_of('flight')
    local calls_ahead = next(ahead) and max(1, ahead.requests or 0) or 0
    local wait = pacer.wait(l.pacer, at, calls_ahead, flying)
    for _, b in ipairs(l.beliefs) do
      local cost = belief.cost_of(b, costs, 1)
      if cost > 0 then
        wait = max(wait, belief.wait(b, at, cost, belief.cost_of(b, ahead, calls_ahead), flying))
      end
    end
    return wait > 0 and ceil(wait * 1e6 - 0.001) or 0
  end

  function learner.send(l, take)
    local at, costs = seconds(l), add_to({ [CALLS] = 1 }, take.costs)
    l.active_at = at
    add_to(l.sent, costs)
    pacer.send(l.pacer, at)
    for _, b in ipairs(l.beliefs) do belief.send(b, at, belief.cost_of(b, costs, 1)) end
    if not take.reports then return land(l, costs, true) end
    timers.add('flight', take.call_id, now, now + FLIGHT, costs)
    return { l.id, at, costs, l.sent, l.answered } -- It is encoded before they change.
  end

  local function find(beliefs, quota)
    for at, b in ipairs(beliefs) do
      if b.name == quota.name and b.unit == quota.unit then return at end
    end
  end

  local function learn(l, feedback, reply)
    local unmentioned, is_explained, asked = l.beliefs, false, feedback[2] or 0
    l.beliefs = {}
    for _, quota in ipairs(feedback[3]) do
      local at = find(unmentioned, quota)
      if at or not find(l.beliefs, quota) then
        local b = at and table.remove(unmentioned, at) or belief.new(quota.name, quota.unit)
        table.insert(l.beliefs, b)
        if belief.hear(b, quota, reply) then
          is_explained = true
          if asked > 0 then belief.obey(b, reply.at + asked) end
        end
      end
    end
    for _, b in ipairs(unmentioned) do
      b.least = b.least - belief.cost_of(b, reply.costs, 1)
      if reply.left_at < b.reset_at and #l.beliefs < MOST_BELIEFS then
        table.insert(l.beliefs, b)
      end
    end
    local p, number = l.pacer, reply.sent_then[CALLS]
    if reply.is_refusal then
      pacer.refused(p, reply.at, reply.left_at, number, l.sent[CALLS], asked, is_explained)
    else
      pacer.accepted(p, reply.at, reply.left_at, number, #feedback[3] > 0)
      if asked > 0 then p.blocked_until = max(p.blocked_until, reply.at + asked) end
    end
  end

  function learner.hear(l, call_id, ending, note, feedback)
    local flight = timers.pop('flight', call_id)
    local is_readable = feedback and note and note[1] == l.id
    if flight then land(l, flight[ABOUT], not is_readable and ending ~= CANCELLED) end
    if not is_readable then return end
    l.active_at = seconds(l)
    learn(l, feedback, {
      at = l.active_at,
      left_at = note[2],
      costs = note[3],
      sent_then = note[4],
      answered_then = note[5],
      sent = l.sent,
      answered = l.answered,
      is_refusal = feedback[1],
    })
  end

  function learner.resume(l)
    l.pacer.blocked_until = min(l.pacer.blocked_until, seconds(l))
  end

  function learner.rewind(l)
    l.origin = min(l.origin, now - ceil(l.active_at * 1e6))
  end

  function learner.report(l)
    if not l.pacer.has_heard then return false end
    local quotas = {}
    for at, b in ipairs(l.beliefs) do quotas[at] = belief.report(b, seconds(l)) end
    return { quotas, l.pacer.rate }
  end

  return learner
end

