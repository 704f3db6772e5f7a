function builders.token_bucket()
  local bucket = {}
  local MAX_MARKS = 64
  local AT, LOW = 1, 2 -- in a mark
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
  local function time_to_repay(tokens, part, rate)
    local time, remainder = multiply_divide(tokens, rate[WINDOW], rate[COUNT])
    local more, left = multiply_divide(remainder + part, 1, rate[COUNT])
    return time + more + (left > 0 and 1 or 0)
  end

  local function owed_at(meter, at)
    local rate = meter.rate
    if bucket.expiry(meter) <= at then return 0, 0 end
    local tokens, part = multiply_divide(at - meter.stamp, rate[COUNT], rate[WINDOW])
    tokens, part = meter.tokens - tokens, meter.part - part
    if part < 0 then tokens, part = tokens - 1, part + rate[WINDOW] end
    if tokens < 0 then return 0, 0 end
    return tokens, part
  end

  function bucket.new(rate, at)
    return { rate = rate, tokens = 0, part = 0, stamp = at, marks = {} }
  end

  function bucket.used(meter, at)
    local tokens, part = owed_at(meter, at)
    return tokens + (part > 0 and 1 or 0)
  end

  function bucket.charge(meter, _, at, cost)
    local lacking, part = owed_at(meter, at)
    local marks, merged = meter.marks, nil
    while #marks > 0 and marks[#marks][LOW] >= lacking do merged = table.remove(marks) end
    if merged and lacking > 0 then marks[#marks + 1] = { merged[AT], lacking } end
    meter.tokens, meter.part, meter.stamp = lacking + cost, part, at
  end

  function bucket.wait(meter, rate, at, need)
    local tokens, part = owed_at(meter, at)
    local excess = tokens + need - rate[SIZE]
    if excess < 0 or (excess == 0 and part == 0) then return 0 end
    return time_to_repay(excess, part, meter.rate)
  end

  function bucket.expect_refund(meter, at)
    local marks = meter.marks
    if #marks > 0 and marks[#marks][AT] == at then table.remove(marks) end
    if #marks >= MAX_MARKS then
      meter.marks = {}
      for index = 1, #marks, 2 do table.insert(meter.marks, marks[index]) end
    end
    table.insert(meter.marks, { at, meter.tokens })
  end

  function bucket.refund(meter, stamp, amount)
    local own = 0
    for _, mark in ipairs(meter.marks) do
      if mark[AT] <= stamp then own = max(own, mark[LOW]) end
    end
    amount = min(amount, own)
    for _, mark in ipairs(meter.marks) do
      mark[LOW] = mark[LOW] >= own and mark[LOW] - amount or min(mark[LOW], own - amount)
    end
    meter.tokens = meter.tokens - amount
    if meter.tokens < 0 then meter.tokens, meter.part = 0, 0 end
  end

  function bucket.recent(meter, span)
    return meter.stamp > now - span and { { meter.stamp, bucket.used(meter, now) } } or {}
  end

  function bucket.expiry(meter)
    return meter.stamp + time_to_repay(meter.tokens, meter.part, meter.rate)
  end

  function bucket.step_back(meter)
    meter.stamp, meter.marks = min(meter.stamp, now), {}
  end

  return bucket
end

