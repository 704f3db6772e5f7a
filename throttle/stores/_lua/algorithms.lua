-- The copy of throttle/_algorithms, where the reasons are given.
--
-- A quota is {id, algorithm, window, rate, size}. Numbers are doubles, so where Python lets an
-- int grow past 2^53, this copy takes another route to the same answer.

local ID, ALGORITHM, WINDOW, RATE, SIZE = 1, 2, 3, 4, 5

-- Each algorithm is built on first use, because a script pays for its closures on every run.
local builders = {}

function builders.fixed_window()
  local fixed = {}

  function fixed.new(quota, now)
    return { quota = quota, closes = now, count = 0 }
  end

  function fixed.used(meter, _, now)
    return now < meter.closes and meter.count or 0
  end

  function fixed.charge(meter, quota, now, cost)
    meter.count = fixed.used(meter, quota, now) + cost
    if now >= meter.closes then meter.closes = now + quota[WINDOW] end
  end

  function fixed.wait(meter, quota, now, need)
    return fixed.used(meter, quota, now) + need <= quota[SIZE] and 0 or meter.closes - now
  end

  function fixed.refund(meter, _, stamp, amount)
    if stamp >= meter.closes - meter.quota[WINDOW] then
      meter.count = max(0, meter.count - amount)
    end
  end

  function fixed.expiry(meter)
    return meter.closes
  end

  function fixed.rewind(meter, now)
    meter.closes = min(meter.closes, now + meter.quota[WINDOW])
  end

  return fixed
end

function builders.sliding_window()
  local sliding = {}
  local WRAP = 2 ^ 52 -- Running totals wrap around; only their differences matter.

  local function entry_at(meter, entry)
    local packed, offset = locate(meter, entry)
    local stamp, total = struct.unpack(ENTRY, packed, offset + 1)
    return stamp, total
  end

  -- Searches from `low` for the first entry whose stamp, or whose total over the base, is above
  -- `value`, in time logarithmic in the distance.
  local function first_above(meter, value, low, by_total)
    local length, high, step, galloping = end_of(meter), low, 1, true
    while low < min(high + (galloping and 1 or 0), length) do
      local probe = galloping and min(high, length - 1) or floor((low + high) / 2)
      local stamp, total = entry_at(meter, probe)
      if (by_total and (total - meter.base) % WRAP or stamp) > value then
        high, galloping = probe, false
      elseif galloping then
        low, high, step = probe + 1, probe + step, step * 2
      else
        low = probe + 1
      end
    end
    return low
  end

  function sliding.new(quota)
    return { quota = quota, head = 0, base = 0, total = 0, tail_start = 0, tail = '' }
  end

  function sliding.used(meter, _, now)
    -- `oldest` is the stamp at `head`, kept so that no page is read until something expires.
    if meter.oldest and meter.oldest <= now - meter.quota[WINDOW] then
      local head = first_above(meter, now - meter.quota[WINDOW], meter.head + 1)
      local _, base = entry_at(meter, head - 1)
      meter.head, meter.base = head, base
      meter.oldest = head < end_of(meter) and entry_at(meter, head) or nil
    end
    return (meter.total - meter.base) % WRAP
  end

  function sliding.charge(meter, _, now, cost)
    meter.total, meter.oldest = (meter.total + cost) % WRAP, min(meter.oldest or now, now)
    meter.tail = meter.tail .. struct.pack(ENTRY, now, meter.total)
  end

  function sliding.wait(meter, quota, now, need)
    local used = sliding.used(meter, quota, now)
    local excess = used + need - quota[SIZE]
    if excess <= 0 then return 0 end
    -- The guess is the answer when costs are even, and otherwise a place to search from.
    local from = meter.head + ceil(excess * (end_of(meter) - meter.head) / used) - 1
    if from > meter.head then
      local _, before = entry_at(meter, from - 1)
      if (before - meter.base) % WRAP >= excess then from = meter.head end
    end
    return entry_at(meter, first_above(meter, excess - 1, from, true)) + quota[WINDOW] - now
  end

  function sliding.refund(meter, now, stamp, amount)
    sliding.used(meter, nil, now)
    local function sum_before(entry)
      if entry == meter.head then return 0 end
      local _, total = entry_at(meter, entry - 1)
      return (total - meter.base) % WRAP
    end
    local start = first_above(meter, stamp - 1, meter.head)
    local stop = first_above(meter, stamp, start)
    if start == stop then return end
    local kept = max(sum_before(start), sum_before(stop) - amount)
    amount = sum_before(stop) - kept
    for entry = start, end_of(meter) - 1 do
      local packed, offset, field = locate(meter, entry)
      local at, total = struct.unpack(ENTRY, packed, offset + 1)
      local sum = (total - meter.base) % WRAP
      total = (meter.base + (entry < stop and min(sum, kept) or sum - amount)) % WRAP
      local after = packed:sub(offset + ENTRY_BYTES + 1)
      packed = packed:sub(1, offset) .. struct.pack(ENTRY, at, total) .. after
      if field then pages[field], changed_pages[field] = packed, packed else meter.tail = packed end
    end
    meter.total = (meter.total - amount) % WRAP
  end

  function sliding.expiry(meter, now)
    if meter.total == meter.base then return now end
    return struct.unpack(ENTRY, meter.tail, #meter.tail - ENTRY_BYTES + 1) + meter.quota[WINDOW]
  end

  function sliding.rewind(meter, now)
    local future = first_above(meter, now, meter.head)
    if future < end_of(meter) then
      local packed, offset = locate(meter, future)
      meter.tail, meter.tail_start = packed:sub(1, offset), future - offset / ENTRY_BYTES
      sliding.charge(meter, nil, now, 0)
    end
  end

  return sliding
end

function builders.token_bucket()
  local bucket = {}
  local MAX_MARKS = 64
  local fmod = math.fmod

  -- Returns the quotient and remainder of a * b / divisor, whose product may be past 2^53.
  local function multiply_divide(a, b, divisor)
    if a * b < 2 ^ 53 then
      local remainder = fmod(a * b, divisor)
      return (a * b - remainder) / divisor, remainder
    end
    local small = fmod(a, divisor)
    local quotient, remainder, bits = 0, 0, b
    for power = 52, 0, -1 do
      quotient, remainder = quotient * 2, remainder * 2
      if bits >= 2 ^ power then bits, remainder = bits - 2 ^ power, remainder + small end
      while remainder >= divisor do quotient, remainder = quotient + 1, remainder - divisor end
    end
    return (a - small) / divisor * b + quotient, remainder
  end

  -- What is owed is whole `tokens` and a `part`, in units of one token over the window.
  local function time_to_repay(tokens, part, quota)
    local time, remainder = multiply_divide(tokens, quota[WINDOW], quota[RATE])
    local more, left = multiply_divide(remainder + part, 1, quota[RATE])
    return time + more + (left > 0 and 1 or 0)
  end

  local function owed_at(meter, quota, now)
    if bucket.expiry(meter) <= now then return 0, 0 end
    local tokens, part = multiply_divide(now - meter.stamp, quota[RATE], quota[WINDOW])
    tokens, part = meter.tokens - tokens, meter.part - part
    if part < 0 then tokens, part = tokens - 1, part + quota[WINDOW] end
    if tokens < 0 then return 0, 0 end
    return tokens, part
  end

  function bucket.new(quota, now)
    return { quota = quota, tokens = 0, part = 0, stamp = now, marks = {} }
  end

  function bucket.used(meter, quota, now)
    local tokens, part = owed_at(meter, quota, now)
    return tokens + (part > 0 and 1 or 0)
  end

  function bucket.charge(meter, quota, now, cost)
    local lacking, part = owed_at(meter, quota, now)
    local marks, merged = meter.marks, nil
    while #marks > 0 and marks[#marks][2] >= lacking do merged = table.remove(marks) end
    if merged and lacking > 0 then marks[#marks + 1] = { merged[1], lacking } end
    meter.tokens, meter.part, meter.stamp = lacking + cost, part, now
  end

  function bucket.wait(meter, quota, now, need)
    local tokens, part = owed_at(meter, quota, now)
    local excess = tokens + need - quota[SIZE]
    if excess < 0 or (excess == 0 and part == 0) then return 0 end
    return min(time_to_repay(excess, part, quota), bucket.expiry(meter) - now)
  end

  function bucket.expect_refund(meter, now)
    local marks = meter.marks
    if #marks > 0 and marks[#marks][1] == now then table.remove(marks) end
    if #marks >= MAX_MARKS then
      meter.marks = {}
      for at = 1, #marks, 2 do table.insert(meter.marks, marks[at]) end
    end
    table.insert(meter.marks, { now, meter.tokens })
  end

  function bucket.refund(meter, _, stamp, amount)
    local own = 0
    for _, mark in ipairs(meter.marks) do
      if mark[1] <= stamp then own = max(own, mark[2]) end
    end
    amount = min(amount, own)
    for _, mark in ipairs(meter.marks) do
      mark[2] = mark[2] >= own and mark[2] - amount or min(mark[2], own - amount)
    end
    meter.tokens = meter.tokens - amount
    if meter.tokens < 0 then meter.tokens, meter.part = 0, 0 end
  end

  function bucket.expiry(meter)
    return meter.stamp + time_to_repay(meter.tokens, meter.part, meter.quota)
  end

  function bucket.rewind(meter, now)
    meter.stamp, meter.marks = min(meter.stamp, now), {}
  end

  return bucket
end

local built = {}

local function algorithm_of(quota)
  local name = quota[ALGORITHM]
  built[name] = built[name] or builders[name]()
  return built[name]
end

