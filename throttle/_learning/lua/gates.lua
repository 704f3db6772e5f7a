-- A gate is {cause, bucket, log, name, unit, usual, marks}, with false for a part that it lacks.

function builders.gates()
  local gates = {}
  local BUCKET, LOG, UNIT, USUAL = 2, 3, 5, 6
  local LEVEL, OPENS, RATE, FULL, PROBES = 1, 2, 3, 4, 5
  local MOST, SPAN, TIMES, AMOUNTS, DROPPED = 1, 2, 3, 4, 5
  local UNLIMITED, LOG_ENTRIES = 1e15, 32

  local function bucket_due(bucket, at, cost, others)
    if bucket[LEVEL] >= cost + others then return at end
    local need = min(bucket[PROBES] and others or cost + others, bucket[FULL])
    return bucket[OPENS] + max(0, need - bucket[LEVEL]) / bucket[RATE]
  end

  local function bucket_spend(bucket, at, cost)
    local level = bucket[LEVEL]
    if at > bucket[OPENS] and level < bucket[FULL] then
      level = min(level + bucket[RATE] * (at - bucket[OPENS]), bucket[FULL])
    end
    bucket[LEVEL], bucket[OPENS] = level - cost, max(bucket[OPENS], at)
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

  function gates.due(gate, at, costs, ahead)
    local cost = costs[gate[UNIT]] or gate[USUAL]
    local others = next(ahead) and (ahead[gate[UNIT]] or gate[USUAL]) or 0
    local due = gate[BUCKET] and bucket_due(gate[BUCKET], at, cost, others) or UNLIMITED
    if gate[LOG] and due > at then due = min(due, log_due(gate[LOG], at, cost, others)) end
    return cost > 0 and due or at
  end

  function gates.spend(all, at, costs, reports, is_scout)
    for _, gate in ipairs(all) do
      local cost = costs[gate[UNIT]] or gate[USUAL]
      local counts = reports or (gate[1] ~= 'concurrency' and gate[1] ~= 'caution')
      if gate[1] == 'scout' then counts = is_scout end
      if counts then
        if gate[BUCKET] then bucket_spend(gate[BUCKET], at, cost) end
        if gate[LOG] and cost > 0 then log_spend(gate[LOG], at, cost) end
      end
    end
  end

  function gates.in_flight(all, at)
    return all[1] and all[1][1] == 'concurrency' and total(all[1][LOG], at) or 0
  end

  function gates.last_opening(all)
    local latest = 0
    for _, gate in ipairs(all) do
      if gate[BUCKET] then latest = max(latest, gate[BUCKET][OPENS]) end
    end
    return latest
  end

  return gates
end

