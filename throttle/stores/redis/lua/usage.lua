-- An account has `meters` by rate id and, when in use: `timers`, `held`, `pause`, `epoch`,
-- `tickets`, `slot_taken_at`, `notes`, and the `learner` of release 0.2. A take's `items` are
-- {amount, unit, main rate, burst rate if any}.

local function charged(meter, rate, at, amount)
  local algorithm = use[rate[ALGORITHM]]
  meter = meter or algorithm.new(rate, at)
  algorithm.charge(meter, rate, at, amount)
  meter.rate = rate
  return meter
end

local function copy_of(meter)
  return cmsgpack.unpack(cmsgpack.pack(meter))
end

local function meter_for(rate, take, looks_only)
  local meter = account.meters[rate[ID]]
  if not (meter and meter.marks) or meter.rate[COUNT] == rate[COUNT] then return meter end
  local since = now - take.rules_age
  meter = charged(copy_of(meter), rate, since >= meter.stamp and since or now, 0)
  if not looks_only then account.meters[rate[ID]], hash.is_changed = meter, true end
  return meter
end

local function wait_for(rate, take, amount, others, looks_only)
  if amount > rate[SIZE] then return MAX_WAIT, TIME end
  if amount + others > rate[SIZE] then
    return wait_for(rate, take, rate[SIZE], 0, looks_only), LINE
  end
  local algorithm, meter = use[rate[ALGORITHM]], meter_for(rate, take, looks_only)
  local held = account.held and account.held[rate[ID]]
  local need, at = amount + others + (held and held.total or 0), now
  if need <= rate[SIZE] then
    return meter and min(algorithm.wait(meter, rate, now, need), MAX_WAIT) or 0, TIME
  end

  meter = meter and not meter.tail and copy_of(meter) or nil
  if held.running > 0 then
    meter, need = charged(meter, rate, now, held.running), need - held.running
  end
  if need > rate[SIZE] then
    for hold in use.timers.in_order('hold') do
      local part = not hold[ABOUT][1] and hold[ABOUT][2][rate[ID]] or 0
      if part > 0 then
        at = hold[ENDS]
        meter, need = charged(meter, rate, at, part), need - part
        if need <= rate[SIZE] then break end
      end
    end
  end
  local wait = min(at - now + algorithm.wait(meter, rate, at, need), MAX_WAIT)
  return wait, held.running > 0 and RUNNING_CALLS or TIME
end

-- Returns a refusal or false, and which of each item's rates would pay.
local function fit_rules(take, ahead, looks_only)
  local longest, blamed, worst, payers = 0, 0, TIME, {}
  for rule, item in ipairs(take.items) do
    local amount, others, wait, blocker = item[1], ahead[item[2]] or 0, 0, TIME
    payers[rule] = 3
    if not take.exempt then
      wait, blocker = wait_for(item[3], take, amount, others, looks_only)
      if item[4] and amount > 0 and (wait > 0 or blocker > 0) then
        local burst_wait, burst_blocker = wait_for(item[4], take, amount, others, looks_only)
        if burst_wait < wait or (burst_wait == wait and burst_blocker < blocker) then
          wait, blocker, payers[rule] = burst_wait, burst_blocker, 4
        end
      end
    end
    worst = max(worst, blocker)
    if wait > longest then longest, blamed = wait, rule end
  end
  return (longest > 0 or worst > 0) and { longest, blamed, worst, 0, 'rule', '', 0, 0 }, payers
end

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

