-- A limit is {cause, bucket, log, name, unit, usual, marks}, with false for a part that it lacks.

function builders.limits()
  local limits = {}
  local CAUSE, BUCKET, LOG, UNIT, USUAL = 1, 2, 3, 5, 6
  local TOKENS, OPENS, RATE, FULL, PROBES = 1, 2, 3, 4, 5
  local MOST, SPAN, TIMES, AMOUNTS, DROPPED = 1, 2, 3, 4, 5
  local UNLIMITED, LOG_ENTRIES = 1e15, 32

  local function bucket_due(bucket, at, cost, others)
    if bucket[TOKENS] >= cost + others then return at end
    local need = min(bucket[PROBES] and others or cost + others, bucket[FULL])
    return bucket[OPENS] + max(0, need - bucket[TOKENS]) / bucket[RATE]
  end

  local function bucket_spend(bucket, at, cost)
    local tokens = bucket[TOKENS]
    if at > bucket[OPENS] and tokens < bucket[FULL] then
      tokens = min(tokens + bucket[RATE] * (at - bucket[OPENS]), bucket[FULL])
    end
    bucket[TOKENS], bucket[OPENS] = tokens - cost, max(bucket[OPENS], at)
  end

  local function total(log, at)
    local times, sum = log[TIMES], 0
    while times[1] and times[1] + log[SPAN] <= at do
      log[DROPPED] = table.remove(times, 1)
      table.remove(log[AMOUNTS], 1)
    end
    for _, amount in ipairs(log[AMOUNTS]) do sum = sum + amount end
    return sum
  end

  local function log_due(log, at, cost, others)
    local excess = total(log, at) + min(cost + others, log[MOST]) - log[MOST]
    for index, time in ipairs(log[TIMES]) do
      if excess <= 0 then break end
      at, excess = time + log[SPAN], excess - log[AMOUNTS][index]
    end
    return at
  end

  -- Here `at` is never before the latest entry.
  local function log_spend(log, at, cost)
    total(log, at)
    local times, amounts = log[TIMES], log[AMOUNTS]
    local last = #times
    if times[last] == at or (last > 1 and at - times[last - 1] < log[SPAN] / LOG_ENTRIES) then
      times[last], amounts[last] = at, amounts[last] + cost
    else
      times[last + 1], amounts[last + 1] = at, cost
    end
  end

  function limits.due(limit, at, costs, ahead)
    local cost = costs[limit[UNIT]] or limit[USUAL]
    local others = next(ahead) and (ahead[limit[UNIT]] or limit[USUAL]) or 0
    local due = limit[BUCKET] and bucket_due(limit[BUCKET], at, cost, others) or UNLIMITED
    if limit[LOG] and due > at then due = min(due, log_due(limit[LOG], at, cost, others)) end
    return cost > 0 and due or at
  end

  function limits.spend(all, at, costs, reports, is_scout)
    for _, limit in ipairs(all) do
      local cost = costs[limit[UNIT]] or limit[USUAL]
      local counts = reports or (limit[CAUSE] ~= 'concurrency' and limit[CAUSE] ~= 'caution')
      if limit[CAUSE] == 'scout' then counts = is_scout end
      if counts then
        if limit[BUCKET] then bucket_spend(limit[BUCKET], at, cost) end
        if limit[LOG] and cost > 0 then log_spend(limit[LOG], at, cost) end
      end
    end
  end

  function limits.in_flight(all, at)
    return all[1] and all[1][CAUSE] == 'concurrency' and total(all[1][LOG], at) or 0
  end

  function limits.last_opening(all)
    local latest = 0
    for _, limit in ipairs(all) do
      if limit[BUCKET] then latest = max(latest, limit[BUCKET][OPENS]) end
    end
    return latest
  end

  return limits
end

