-- `account.tickets` is a list, and `hash.alerts` has the owners to tell.

function builders.tickets()
  local tickets = {}
  local GRACE, LONGEST_BLIND_WAIT = 1.5e6, 3e6

  local function own_ticket()
    for at, ticket in ipairs(account.tickets or NONE) do
      if ticket.owner == owner then return ticket, at end
    end
  end

  local function speaks_for(own, take)
    return own.call_id == take.call_id or take.role == LEADS
  end

  local function concerns(ticket, take)
    return (ticket.costs[''] or take.lane) == take.lane
  end

  local function arrival_of(take)
    local own = own_ticket()
    return own and own.call_id == take.call_id and own.arrival or now - take.waited
  end

  function tickets.expire()
    local all = account.tickets
    for at = #all, 1, -1 do
      if all[at].expires <= now then table.remove(all, at) end
    end
    account.tickets = all[1] and all
  end

  function tickets.ahead_of(take)
    local ahead, arrival = {}, arrival_of(take)
    for _, ticket in ipairs(account.tickets) do
      local is_better = ticket.priority > take.priority
      if ticket.owner == owner then
        is_better = ticket.priority >= take.priority and not speaks_for(ticket, take)
      elseif ticket.priority == take.priority then
        is_better = ticket.arrival < arrival or (ticket.arrival == arrival and ticket.owner < owner)
      end
      if is_better and concerns(ticket, take) then table.insert(ahead, ticket) end
    end
    return ahead
  end

  function tickets.bars(ticket, take)
    if ticket.owner == owner then return take.role ~= PASSES_BY end
    return ticket.priority > take.priority
  end

  function tickets.leave(take, refusal)
    local own, at = own_ticket()
    local costs = { [''] = refusal[LANE] > 0 and refusal[LANE] or nil }
    if own and own.call_id ~= take.call_id then
      local is_outranked = own.priority >= take.priority and take.role ~= LEADS
      if (costs[''] and not own.costs['']) or (is_outranked and concerns(own, take)) then return end
    end
    for unit, cost in pairs(take.costs) do costs[unit] = cost end
    local back = max(refusal[WAIT], refusal[BLOCKER] == TIME and 0 or LONGEST_BLIND_WAIT)
    account.tickets = account.tickets or {}
    account.tickets[at or #account.tickets + 1] = {
      owner = owner,
      call_id = take.call_id,
      priority = take.priority,
      arrival = arrival_of(take),
      costs = costs,
      slots = min(take.max_in_flight, 1),
      expires = now + back + GRACE,
    }
  end

  function tickets.alert(list)
    for _, ticket in ipairs(list or NONE) do
      if not ticket.is_alerted then
        ticket.is_alerted, ticket.expires = true, min(ticket.expires, now + GRACE)
        hash.alerts, hash.is_changed = hash.alerts or {}, true
        table.insert(hash.alerts, ticket.owner)
      end
    end
  end

  function tickets.withdraw(call_id)
    local own, at = own_ticket()
    if not own or own.call_id ~= call_id then return end
    table.remove(account.tickets, at)
    account.tickets, hash.is_changed = account.tickets[1] and account.tickets, true
    tickets.alert(account.tickets)
  end

  function tickets.step_aside(take)
    local own = own_ticket()
    if own and (own.call_id == take.call_id or (concerns(own, take) and speaks_for(own, take))) then
      tickets.withdraw(own.call_id)
    end
  end

  return tickets
end

