-- `account.tickets` is a list, and `hash.notifications` has the owners to tell.

function builders.remote_queue()
  local remote_queue = {}
  local GRACE, LONGEST_BLIND_WAIT = 1.5e6, 3e6

  local function own_waiter()
    for at, waiter in ipairs(account.tickets or NONE) do
      if waiter.owner == owner then return waiter, at end
    end
  end

  local function speaks_for(own, acquire)
    return own.call_id == acquire.call_id or acquire.role == LEADS
  end

  local function concerns(waiter, acquire)
    return (waiter.costs[''] or acquire.subqueue) == acquire.subqueue
  end

  local function arrival_of(acquire)
    local own = own_waiter()
    return own and own.call_id == acquire.call_id and own.arrival or now - acquire.waited
  end

  function remote_queue.expire()
    local all = account.tickets
    for at = #all, 1, -1 do
      if all[at].expires <= now then table.remove(all, at) end
    end
    account.tickets = all[1] and all
  end

  function remote_queue.ahead_of(acquire)
    local ahead, arrival = {}, arrival_of(acquire)
    for _, waiter in ipairs(account.tickets) do
      local is_better = waiter.priority > acquire.priority
      if waiter.owner == owner then
        is_better = waiter.priority >= acquire.priority and not speaks_for(waiter, acquire)
      elseif waiter.priority == acquire.priority then
        is_better = waiter.arrival < arrival or (waiter.arrival == arrival and waiter.owner < owner)
      end
      if is_better and concerns(waiter, acquire) then table.insert(ahead, waiter) end
    end
    return ahead
  end

  function remote_queue.bars(waiter, acquire)
    if waiter.owner == owner then return acquire.role ~= PASSES_BY end
    return waiter.priority > acquire.priority
  end

  function remote_queue.leave(acquire, rejection)
    local own, at = own_waiter()
    local costs = { [''] = rejection[SUBQUEUE] > 0 and rejection[SUBQUEUE] or nil }
    if own and own.call_id ~= acquire.call_id then
      local is_outranked = own.priority >= acquire.priority and acquire.role ~= LEADS
      if (costs[''] and not own.costs['']) or (is_outranked and concerns(own, acquire)) then
        return
      end
    end
    for unit, cost in pairs(acquire.costs) do costs[unit] = cost end
    local back = max(rejection[WAIT], rejection[BLOCKER] == TIME and 0 or LONGEST_BLIND_WAIT)
    account.tickets = account.tickets or {}
    account.tickets[at or #account.tickets + 1] = {
      owner = owner,
      call_id = acquire.call_id,
      priority = acquire.priority,
      arrival = arrival_of(acquire),
      costs = costs,
      slots = min(acquire.max_in_flight, 1),
      expires = now + back + GRACE,
    }
  end

  function remote_queue.notify(list)
    for _, waiter in ipairs(list or NONE) do
      if not waiter.is_alerted then
        waiter.is_alerted, waiter.expires = true, min(waiter.expires, now + GRACE)
        hash.notifications, hash.is_changed = hash.notifications or {}, true
        table.insert(hash.notifications, waiter.owner)
      end
    end
  end

  function remote_queue.withdraw(call_id)
    local own, at = own_waiter()
    if not own or own.call_id ~= call_id then return end
    table.remove(account.tickets, at)
    account.tickets, hash.is_changed = account.tickets[1] and account.tickets, true
    remote_queue.notify(account.tickets)
  end

  function remote_queue.step_aside(acquire)
    local own = own_waiter()
    if
      own and (own.call_id == acquire.call_id or (concerns(own, acquire)
        and speaks_for(own, acquire)))
    then
      remote_queue.withdraw(own.call_id)
    end
  end

  return remote_queue
end

