local function charge(rate, at, amount, refundable)
  local meter = charged(account.meters[rate[ID]], rate, at, amount)
  account.meters[rate[ID]] = meter
  if refundable and meter.marks then use.token_bucket.expect_refund(meter, at) end
end

local function land(amounts, at)
  for id, amount in pairs(amounts) do
    if amount > 0 then charge(account.held[id].rate, at, amount, account.epoch) end
  end
end

local function forget_meter(id)
  local meter = account.meters[id]
  if meter.tail then drop_pages(meter, math.huge) end
  account.meters[id] = nil
end

local function advance()
  if account.timers then
    for hold in use.timers.pop_ended, 'hold' do
      use.holds.count(hold[ABOUT], -1)
      land(hold[ABOUT][2], hold[ENDS])
    end
    while use.timers.pop_ended('slot') or use.timers.pop_ended('sender') do end
  end
  if count_of('hold') == 0 then account.held = nil end
  for id, meter in pairs(account.meters) do
    if use[meter.rate[ALGORITHM]].expiry(meter) <= now then forget_meter(id) end
  end
  if not account.held and not next(account.meters) then account.epoch = nil end
  if account.pause and account.pause.ends <= now then account.pause = nil end
  if account.tickets then use.tickets.expire() end
  if account.learner and not use.learner.advance(account.learner) then account.learner = nil end
end

local function refuse(take, refusal)
  if take.role == JOINS or take.role == LEADS then
    use.tickets.leave(take, refusal)
    hash.is_changed = true
  end
  return { 0, unpack(refusal) }
end

local function step_aside(take)
  if account.tickets then use.tickets.withdraw(take.call_id, take.role == LEADS) end
end

local function admit(take, payers)
  hash.is_changed = true
  step_aside(take)
  local id, stamp, amounts, departure = take.call_id, now, nil, nil
  for rule, item in ipairs(take.items) do
    local amount, rate = item[1], item[payers[rule]]
    if amount > 0 and take.hold ~= 0 then
      use.holds.track(rate)
      amounts = amounts or {}
      amounts[rate[ID]] = amount
    elseif amount > 0 then
      charge(rate, now, amount, take.refundable)
    end
  end
  if take.learns and not take.exempt and (account.learner or take.reports) then
    account.learner = account.learner or use.learner.new(id)
    departure = use.learner.send(account.learner, take)
  end
  if id == 0 then return 1 end
  if amounts then
    stamp = now + (take.hold < 0 and lease or take.hold)
    use.holds.add(id, now, stamp, { true, amounts })
  end
  if take.max_in_flight > 0 then use.timers.add('slot', id, now, now + lease, false) end
  if take.refundable then account.epoch = account.epoch or id end
  return { 1, stamp, account.epoch or 0, departure or false, unpack(payers) }
end

local function rewind()
  for _, meter in pairs(account.meters) do use[meter.rate[ALGORITHM]].rewind(meter) end
  for kind in pairs(account.timers or NONE) do use.timers.rewind(kind) end
  local pause = account.pause
  if pause and pause.since > now then
    pause.since, pause.ends = now, now + pause.ends - pause.since
  end
  if account.tickets then use.tickets.alert(account.tickets) end
  if account.learner then use.learner.rewind(account.learner) end
  account.epoch, account.tickets, hash.is_changed = nil, nil, true
end

local function expiry()
  local latest = account.pause and account.pause.ends or now
  for _, meter in pairs(account.meters) do
    latest = max(latest, use[meter.rate[ALGORITHM]].expiry(meter))
  end
  for kind in pairs(account.timers or NONE) do
    latest = max(latest, select(3, use.timers.span(kind)))
  end
  for _, ticket in ipairs(account.tickets or NONE) do latest = max(latest, ticket.expires) end
  if account.learner then latest = max(latest, use.learner.expiry(account.learner)) end
  for id, held in pairs(count_of('hold') > 0 and account.held or NONE) do
    local rate, meter = held.rate, account.meters[id]
    local algorithm, windows = use[rate[ALGORITHM]], rate[BOUNDARIES] and 2 or 1
    local landed = max(select(3, use.timers.span('hold')), meter and algorithm.expiry(meter) or now)
    if rate[ALGORITHM] == 'token_bucket' then
      local used = meter and algorithm.used(meter, now) or 0
      windows = windows + floor((held.total + used) / rate[COUNT])
    end
    latest = max(latest, landed + windows * rate[WINDOW])
  end
  return latest
end

-- The operations other than take. Each returns its answer.
function builders.operations()
  local operations = {}

  local function tell_of_change()
    hash.is_changed = true
    if account.tickets then use.tickets.alert(account.tickets) end
  end

  function operations.finish(id, stamp, epoch, note, ending, slot_id, changes, feedback)
    local had_slot = slot_id > 0 and use.timers.pop('slot', slot_id) and true or false
    local hold = account.held and use.timers.get('hold', id)
    local about = hold and hold[ABOUT]
    if hold then use.holds.count(about, -1) end
    for _, each in ipairs(changes) do
      local rate, change = each[1], each[2]
      local meter = account.meters[rate[ID]]
      if change > 0 then
        charge(rate, now, change, false)
      elseif hold then
        about[2][rate[ID]] = about[2][rate[ID]] + change
      elseif meter and epoch == (account.epoch or 0) then
        use[rate[ALGORITHM]].refund(meter, stamp, -change)
      end
    end
    if hold and (ending == RETURNED or ending == CANCELLED) then
      use.timers.pop('hold', id)
      if ending == RETURNED then
        land(about[2], now)
        stamp = now
      end
    elseif hold then
      about[1] = ending == RUNNING
      use.holds.count(about, 1)
      use.timers.update('hold', hold)
    end
    if account.learner and (feedback or ending ~= RUNNING) then
      use.learner.hear(account.learner, id, ending, note, feedback)
    end
    if account.tickets then use.tickets.withdraw(id, false) end
    tell_of_change()
    return { stamp, had_slot }
  end

  function operations.renew(id, hold)
    local kind = hold and 'hold' or 'slot'
    local timer, ends = use.timers.pop(kind, id), now + (hold or lease)
    hash.is_changed = true
    if not timer then return nil end
    use.timers.add(kind, id, now, ends, timer[ABOUT])
    if ends <= now then
      advance()
      tell_of_change()
    end
    return ends
  end

  function operations.peek(take)
    local usage = {}
    for rule, item in ipairs(take.items) do
      local remaining, reset_after = 0, 0
      for role = 3, #item do
        local rate = item[role]
        local meter, held = meter_for(rate, take, true), account.held and account.held[rate[ID]]
        local used = (meter and use[rate[ALGORITHM]].used(meter, now) or 0)
          + (held and held.total or 0)
        remaining = remaining + max(0, rate[SIZE] - used)
        reset_after = max(reset_after, (wait_for(rate, take, rate[SIZE], 0, true)))
      end
      usage[rule] = { remaining, reset_after }
    end
    local paused_for = account.pause and account.pause.ends - now or 0
    local learned = account.learner and use.learner.report(account.learner) or false
    return { judge(take, true), usage, count_of('slot'), paused_for, learned }
  end

  function operations.pause(length)
    if not length then
      account.pause = nil
      if account.learner then use.learner.resume(account.learner) end
    elseif now + length > (account.pause and account.pause.ends or now) then
      account.pause = { since = now, ends = now + length }
    end
    tell_of_change()
  end

  function operations.reset()
    for id in pairs(account.meters) do forget_meter(id) end
    use.timers.clear('hold')
    use.timers.clear('flight')
    account.held, account.pause, account.learner, account.epoch = nil, nil, nil, nil
    tell_of_change()
  end

  return operations
end

