-- `account.timers[kind]` is {count, lists}. Timers of one length end in the order that they began,
-- so each length has a linked list: {length, first, last, when the first ends, when the last does}.
-- A timer is the field <kind>:<id>, and holds {ends, id, since, about, previous id, next id}.

local ENDS, CALL, SINCE, ABOUT = 1, 2, 3, 4

local function count_of(kind)
  local timers = account.timers and account.timers[kind]
  return timers and timers.count or 0
end

function builders.timers()
  local timers = {}
  local PREVIOUS, NEXT = 5, 6

  local function field_of(kind, id)
    return string.format('%s:%.0f', kind, id)
  end

  function timers.get(kind, id)
    return count_of(kind) > 0 and get_field(field_of(kind, id), cmsgpack.unpack)
  end

  function timers.update(kind, timer)
    set_field(field_of(kind, timer[CALL]), timer)
  end

  local function list_for(all, length)
    for at, list in ipairs(all.lists) do
      if list.length == length then return list, at end
    end
  end

  local function link(kind, id, side, other)
    local timer = timers.get(kind, id)
    timer[side] = other
    timers.update(kind, timer)
    return timer[ENDS]
  end

  function timers.add(kind, id, since, ends, about)
    account.timers = account.timers or {}
    local all = account.timers[kind] or { count = 0, lists = {} }
    local list = list_for(all, ends - since)
    if list then
      link(kind, list.last, NEXT, id)
    else
      list = { length = ends - since, first = id, last = 0, soonest = ends }
      table.insert(all.lists, list)
    end
    timers.update(kind, { ends, id, since, about, list.last, 0 })
    account.timers[kind], all.count, list.last, list.latest = all, all.count + 1, id, ends
  end

  function timers.pop(kind, id)
    local timer = timers.get(kind, id)
    if not timer then return nil end
    local all, before, after = account.timers[kind], timer[PREVIOUS], timer[NEXT]
    local list, at = list_for(all, timer[ENDS] - timer[SINCE])
    local earlier_ends = before > 0 and link(kind, before, NEXT, after)
    local later_ends = after > 0 and link(kind, after, PREVIOUS, before)
    if before == 0 then list.first, list.soonest = after, later_ends end
    if after == 0 then list.last, list.latest = before, earlier_ends end
    if list.first == 0 then table.remove(all.lists, at) end
    set_field(field_of(kind, id), false)
    all.count = all.count - 1
    if all.count == 0 then account.timers[kind] = nil end
    return timer
  end

  -- Returns when the first ends, its id, and when the last ends. There must be one.
  function timers.span(kind)
    local first, latest = nil, -math.huge
    for _, list in ipairs(account.timers[kind].lists) do
      if not first or list.soonest < first.soonest then first = list end
      latest = max(latest, list.latest)
    end
    return first.soonest, first.first, latest
  end

  function timers.pop_ended(kind)
    if count_of(kind) == 0 then return nil end
    local soonest, id = timers.span(kind)
    return soonest <= now and timers.pop(kind, id) or nil
  end

  function timers.in_order(kind)
    local cursors = {}
    for at, list in ipairs(count_of(kind) > 0 and account.timers[kind].lists or NONE) do
      cursors[at] = timers.get(kind, list.first)
    end
    return function()
      local first, from
      for at, timer in ipairs(cursors) do
        if timer and (not first or timer[ENDS] < first[ENDS]) then first, from = timer, at end
      end
      if first then cursors[from] = first[NEXT] > 0 and timers.get(kind, first[NEXT]) end
      return first
    end
  end

  function timers.clear(kind)
    for timer in timers.in_order(kind) do set_field(field_of(kind, timer[CALL]), false) end
    if account.timers then account.timers[kind] = nil end
  end

  function timers.step_back(kind)
    for timer in timers.in_order(kind) do
      if timer[SINCE] > now then
        timer[SINCE], timer[ENDS] = now, now + timer[ENDS] - timer[SINCE]
        timers.update(kind, timer)
      end
    end
    for _, list in ipairs(account.timers[kind].lists) do
      list.soonest = min(list.soonest, now + list.length)
      list.latest = min(list.latest, now + list.length)
    end
  end

  return timers
end

