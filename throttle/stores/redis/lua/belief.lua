-- A quota is {remaining, reset_after, limit, window, unit, name, refills}, with false for None.

local CALLS = ''

function builders.belief()
  local belief = {}
  local ROUNDING, PROBE, JITTER, DELAY, SHORT_WINDOW, MARKS = 2, 1, 0.05, 0.5, 30, 40
  local AT_RESET, MAYBE_WEIGHTED, WEIGHTED, NOT_WEIGHTED, REFILLING = 0, 1, 2, 3, 4

  function belief.new(name, unit)
    local b = { name = name, unit = unit, kind = AT_RESET, marks = {} }
    local numbers = 'limit window level at rate least margin spent reset_at probe_at longest '
      .. 'grown_with doubted_at number left_at heard_at remaining lifetime average samples'
    for field in numbers:gmatch('%S+') do b[field] = 0 end
    return b
  end

  function belief.cost_of(b, costs, calls)
    return costs[b.unit] or calls * b.average
  end

  local function nonzero(value)
    return value ~= 0 and value
  end

  local function reset_after_of(quota)
    return quota.reset_after or nonzero(quota.window) or PROBE
  end

  local function level_at(b, at)
    return b.rate > 0 and min(b.limit, b.level + b.rate * (at - b.at)) or b.level
  end

  local function keeps_last_call(b, cost)
    return b.lifetime < b.window or (b.kind == AT_RESET and b.limit >= 12 * cost)
  end

  local function when_answered(b, total)
    for _, mark in ipairs(b.marks) do
      if mark[2] >= total then return mark[1] end
    end
    return math.huge
  end

  local function mark(b, quota, reply, cost, flying)
    local marks, used = b.marks, b.limit - quota.remaining
    local age = max(0, reply.left_at - when_answered(b, b.spent + cost - used))
    local may_guess = b.limit >= (b.window <= 3 and 5 or 12) * cost
    local guess = nonzero(quota.window) or b.window - (may_guess and 1 or 0)
    b.lifetime = max(b.lifetime, guess, floor(age + 1.001))
    local total = marks[1] and max(b.spent - flying, marks[#marks][2]) or b.spent - flying
    if marks[2] and reply.at - marks[#marks - 1][1] < (b.window + 1) / MARKS then
      table.remove(marks)
    end
    table.insert(marks, { reply.at, total })
    while marks[2] and marks[2][1] < reply.at - b.window - 1 do table.remove(marks, 1) end
  end

  local function due_in_window(b, at, cost, others)
    local left = b.level - min(b.margin, max(0, b.limit - cost)) - cost - others
    if left < 0 then
      local may_be_full = not b.has_cycled and min(b.limit, b.spent) >= 20 * cost
      local delay = may_be_full and b.is_rounded and b.window * cost / b.limit or 0
      local expiry = when_answered(b, b.spent + cost + others + b.margin - b.limit)
      return max(min(b.reset_at + delay, expiry + b.lifetime), b.probe_at)
    end
    if left < cost and b.marks[1] and b.margin == 0 and keeps_last_call(b, cost) then
      local oldest = when_answered(b, b.spent + b.level + cost - b.limit)
      return min(b.reset_at - min(0.4, b.window / 4), oldest + b.lifetime)
    end
    return at
  end

  local function spare(b, cost, flying)
    if b.kind ~= REFILLING then return b.margin + b.rate * JITTER + min(cost, b.limit / 50) end
    local wanted = (2 + flying / 3) * cost + b.rate * DELAY + b.limit / 50
    return b.margin + min(wanted, max(0, b.limit - cost) / 2)
  end

  function belief.wait(b, at, cost, others, flying)
    if b.kind == MAYBE_WEIGHTED and flying > 0 and b.probe_at > at then return b.probe_at - at end
    local due
    if b.rate > 0 then
      local need = min(cost + others + spare(b, cost, flying), b.limit)
      due = at + (need - level_at(b, at)) / b.rate
    else
      due = due_in_window(b, at, cost, others)
    end
    local last = b.kind == REFILLING and b.reset_at or b.heard_at + b.longest
    return min(due, max(last, b.probe_at)) - at
  end

  function belief.send(b, at, cost)
    b.level, b.at, b.probe_at, b.spent = level_at(b, at) - cost, at, at + PROBE, b.spent + cost
  end

  local function between(b, earlier, later, reply)
    if reply.costs[b.unit] then return (later[b.unit] or 0) - (earlier[b.unit] or 0) end
    return (later[CALLS] - earlier[CALLS]) * b.average
  end

  local function weigh_calls(b, quota, reply)
    if b.number == 0 then
      b.average = min(b.limit - quota.remaining, b.limit / 4)
      return
    end
    local calls = reply.sent_then[CALLS] - b.number
    local before = b.remaining + b.rate * (reply.left_at - b.left_at)
    if b.rate == 0 and quota.remaining > before then return end
    local fall = min(before, b.limit) - quota.remaining
    b.samples = min(b.samples + calls, max(calls, 100))
    b.average = max(0, b.average + (fall - calls * b.average) / b.samples)
  end

  local function follow(b, quota, reply, cost)
    local since = min(b.rate * (reply.at - reply.left_at), max(0, b.limit - cost))
    local later = between(b, reply.sent_then, reply.sent, reply)
    if b.kind ~= REFILLING then
      later = max(later, between(b, reply.answered, reply.sent, reply) - since)
    end
    local level = min(b.limit, quota.remaining + since - later)
    if b.kind ~= REFILLING then
      local earlier = between(b, reply.answered_then, reply.sent_then, reply) - cost
      level = max(level - earlier, min(level, level_at(b, reply.at) + cost / 2))
    end
    b.level, b.at = level, reply.at
  end

  local function hear_of_refill(b, quota, reply, cost)
    local used = b.limit - quota.remaining
    if used > 0 and quota.reset_after > 0 then b.rate = used / quota.reset_after end
    b.kind, b.reset_at, b.window = REFILLING, reply.at + quota.reset_after, quota.window or 0
    follow(b, quota, reply, cost)
  end

  local function hear_of_reset(b, quota, reply, before, has_grown)
    local reset_after = reset_after_of(quota)
    b.window = nonzero(quota.window) or max(b.window, quota.reset_after or 0)
    b.is_rounded = reset_after % 1 == 0 and b.window >= 1
    local reset_at, carried = reply.at + reset_after, b.limit - before
    local moved = b.number > 0 and reset_at - b.reset_at or 0
    local is_next_window = moved > 0.6 * b.window
    local is_due = reply.left_at >= b.reset_at and b.rate == 0 and b.margin == 0
    local is_unproven = (b.kind == MAYBE_WEIGHTED or b.kind == WEIGHTED) and carried < b.limit / 4
    if b.kind == REFILLING or is_unproven then
      b.kind, b.rate = AT_RESET, 0
    elseif b.kind == MAYBE_WEIGHTED and reply.left_at > b.doubted_at then
      b.kind = quota.remaining >= b.remaining + 1 and WEIGHTED or NOT_WEIGHTED
    elseif is_due and moved > 0.5 and moved < min(0.6 * b.window, b.window - ROUNDING) then
      b.kind, b.has_cycled = NOT_WEIGHTED, true
    elseif b.kind == AT_RESET and is_next_window and carried > 0.4 * b.limit then
      local is_safe = b.least - between(b, reply.answered, reply.sent, reply) >= 1
      local is_like_log = b.marks[1] and b.lifetime <= b.window
      local may_be = b.limit >= 4 and nonzero(quota.reset_after) and not is_like_log
      local has_passed = reply.left_at + max(0, reset_after - ROUNDING) >= b.reset_at
      if may_be and (has_grown or has_passed) and (is_safe or not b.has_grown) then
        b.kind, b.doubted_at = MAYBE_WEIGHTED, reply.at
      end
    end
    if b.kind ~= MAYBE_WEIGHTED and b.kind ~= WEIGHTED then
      b.rate = 0
    elseif is_next_window then
      b.rate = max(0, carried) / max(reset_after, 0.9 * b.window)
    end

    local is_same = not has_grown and reply.at < b.reset_at and moved < ROUNDING
    is_same = is_same and not (b.kind == NOT_WEIGHTED and b.marks[1])
    if is_next_window then
      b.has_cycled, b.has_grown = true, false
    elseif has_grown and b.number > 0 then
      b.has_grown = true
    end
    b.reset_at = is_same and min(b.reset_at, reset_at) or reset_at
  end

  local function hear_of_window(b, quota, reply, cost, is_latest)
    local overlap = max(0, between(b, reply.answered_then, reply.answered, reply) - cost)
    local sure, number = quota.remaining - overlap, reply.sent_then[CALLS]
    local flying = between(b, reply.answered, reply.sent, reply)
    b.least = b.least - (reply.is_refusal and 0 or cost)
    local has_grown = is_latest and sure > b.least
    if has_grown or b.number == 0 then
      b.least, b.grown_with = sure, number
    elseif number > b.grown_with then
      local is_shared = b.margin > 0 or reply.is_refusal
      b.least = min(b.least, quota.remaining + (is_shared and 0 or flying))
    end
    if is_latest then hear_of_reset(b, quota, reply, sure + cost, has_grown) end
    if b.is_rounded and b.has_cycled and b.window <= SHORT_WINDOW and b.rate == 0 then
      mark(b, quota, reply, cost, flying)
    else
      b.marks = {}
    end
    if b.rate == 0 then
      b.level, b.at = b.least - flying, reply.at
    elseif b.kind == MAYBE_WEIGHTED then
      b.level, b.at = -2 * cost - spare(b, cost, 0), reply.at
      b.remaining = min(b.remaining, quota.remaining)
    elseif is_latest then
      follow(b, quota, reply, cost)
    end
  end

  function belief.hear(b, quota, reply)
    local number = reply.sent_then[CALLS]
    local is_latest, was_limit = number > b.number, b.limit
    if number == reply.sent[CALLS] then b.probe_at = 0 end
    if is_latest then
      b.longest = max(b.longest, reset_after_of(quota))
      b.limit = max(nonzero(quota.limit) or b.limit, quota.remaining)
      if not reply.costs[b.unit] and not reply.is_refusal then weigh_calls(b, quota, reply) end
    end
    local cost = belief.cost_of(b, reply.costs, 1)
    local is_dated = (quota.reset_after or quota.window) and true
    local is_short = quota.remaining < cost * (b.unit == 'requests' and 1 or 4)
    local explains = reply.is_refusal and is_dated and (is_short or quota.remaining == 0)
    if explains and b.kind == MAYBE_WEIGHTED then
      b.kind = NOT_WEIGHTED
    elseif explains and b.limit == was_limit then
      b.margin = min(b.margin + cost, b.limit / 5)
    elseif b.margin > 0 then
      b.margin = b.margin * (1 - min(1, cost / (30 * max(b.limit, 1))))
      b.margin = b.margin > cost / 10 and b.margin or 0
    end

    if is_latest and quota.refills and nonzero(quota.limit) and quota.reset_after then
      hear_of_refill(b, quota, reply, cost)
    elseif b.kind ~= REFILLING or is_latest then
      hear_of_window(b, quota, reply, cost, is_latest)
    end
    if is_latest then
      b.number, b.left_at, b.remaining = number, reply.left_at, quota.remaining
      b.is_dated, b.heard_at = is_dated, reply.at
    end
    return explains
  end

  function belief.obey(b, retry_at)
    if b.rate == 0 then b.reset_at = retry_at end
  end

  function belief.report(b, at)
    local is_back = b.rate == 0 and b.is_dated and at >= b.reset_at and b.limit > 0
    return {
      remaining = floor(min(max(0, is_back and b.limit or level_at(b, at)), 1e12)),
      reset_after = b.is_dated and max(0, b.reset_at - at) or nil,
      limit = nonzero(b.limit) or nil,
      window = nonzero(b.window) or nil,
      unit = b.unit,
      name = b.name,
      refills = b.kind == REFILLING,
    }
  end

  return belief
end

