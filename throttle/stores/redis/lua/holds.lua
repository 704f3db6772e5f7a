-- `account.held` has {rate, total, running} by rate id.

function builders.holds()
  local holds, timers = {}, use.timers

  function holds.count(about, sign)
    for id, amount in pairs(about[AMOUNTS]) do
      local held = account.held[id]
      held.total = held.total + sign * amount
      if about[IS_RUNNING] then held.running = held.running + sign * amount end
    end
  end

  function holds.track(rate)
    account.held = account.held or {}
    local held = account.held[rate[ID]] or { total = 0, running = 0 }
    local boundaries = rate[BOUNDARIES]
    -- A longer hold that is already there may land beyond the boundaries that this call knows.
    for _, boundary in ipairs(boundaries and held.rate and held.rate[BOUNDARIES] or NONE) do
      if boundary > boundaries[#boundaries] then table.insert(boundaries, boundary) end
    end
    account.held[rate[ID]], held.rate = held, rate
  end

  function holds.add(id, since, ends, about)
    timers.add('hold', id, since, ends, about)
    holds.count(about, 1)
  end

  return holds
end

