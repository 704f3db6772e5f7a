-- The copy of throttle/_ledger.py, where the reasons are given.
--
-- An account has `meters` by quota id and, when in use: `holds` in order of ending, `held` (their
-- quotas by id), `slots`, `pause` and `epoch`. Holds, slots and the pause have `since` and `ends`.

local MAX_WAIT = 36500 * 86400 * 1e6
local TIME, HOLD, SLOT = 0, 1, 2
local RUNNING, RETURNED = 0, 1
local NONE = {}

local account, now

local function charge(meter, quota, at, amount)
  local algorithm = algorithm_of(quota)
  meter = meter or algorithm.new(quota, at)
  algorithm.charge(meter, quota, at, amount)
  meter.quota = quota
  return meter
end

local function spend(quota, at, amount, refundable)
  local meter = charge(account.meters[quota[ID]], quota, at, amount)
  account.meters[quota[ID]] = meter
  if refundable and meter.marks then algorithm_of(quota).expect_refund(meter, at) end
end

local function spend_hold(hold, at)
  for id, amount in pairs(hold.amounts) do
    if amount > 0 then spend(account.held[id], at, amount, account.epoch) end
  end
end

local function ends_sooner(a, b)
  return a.ends < b.ends or (a.ends == b.ends and a.id < b.id)
end

local function add_hold(hold)
  local holds = account.holds
  local at = #holds + 1
  while at > 1 and ends_sooner(hold, holds[at - 1]) do at = at - 1 end
  table.insert(holds, at, hold)
end

local function remove_by_id(list, id)
  for at, each in ipairs(list or NONE) do
    if each.id == id then return table.remove(list, at) end
  end
end

-- Returns how much of a quota is held, and how much of that by running calls.
local function held_of(quota)
  local total, running = 0, 0
  for _, hold in ipairs(account.holds or NONE) do
    local amount = hold.amounts[quota[ID]] or 0
    total, running = total + amount, running + (hold.running and amount or 0)
  end
  return total, running
end

local function used_of(quota)
  local meter = account.meters[quota[ID]]
  return (meter and algorithm_of(quota).used(meter, quota, now) or 0) + held_of(quota)
end

local function advance()
  local holds, slots = account.holds, account.slots
  while holds and holds[1] and holds[1].ends <= now do
    local hold = table.remove(holds, 1)
    spend_hold(hold, hold.ends)
  end
  if holds and not holds[1] then account.holds, account.held = nil, nil end
  for id, meter in pairs(account.meters) do
    local algorithm = algorithm_of(meter.quota)
    if meter.tail then algorithm.used(meter, meter.quota, now) end
    if algorithm.expiry(meter, now) <= now then account.meters[id] = nil end
  end
  if not account.holds and not next(account.meters) then account.epoch = nil end
  if account.pause and account.pause.ends <= now then account.pause = nil end
  for at = #(slots or NONE), 1, -1 do
    if slots[at].ends <= now then table.remove(slots, at) end
  end
end

local function wait_for(quota, amount)
  if amount > quota[SIZE] then return MAX_WAIT, TIME end
  local algorithm, meter = algorithm_of(quota), account.meters[quota[ID]]
  local total, running = held_of(quota)
  local need = amount + total
  if need <= quota[SIZE] then
    return meter and min(algorithm.wait(meter, quota, now, need), MAX_WAIT) or 0, TIME
  end

  local scratch = meter and not meter.tail and cmsgpack.unpack(cmsgpack.pack(meter)) or nil
  local held_quota, at = account.held[quota[ID]], now
  if running > 0 then
    scratch, need = charge(scratch, held_quota, now, running), need - running
  end
  for _, hold in ipairs(account.holds) do
    if need <= quota[SIZE] then break end
    local part = hold.amounts[quota[ID]] or 0
    if not hold.running and part > 0 then
      at = hold.ends
      scratch, need = charge(scratch, held_quota, at, part), need - part
    end
  end
  local wait = min(at - now + algorithm.wait(scratch, quota, at, need), MAX_WAIT)
  return wait, running > 0 and HOLD or TIME
end

-- A demand is {exempt, charge...}, and a charge is {amount, main quota, burst quota if any}.
-- Returns the longest wait, its rule's number, the blocker, and 1 for each rule that bursts.
local function judge(demand, max_in_flight)
  local longest, blamed, worst = account.pause and account.pause.ends - now or 0, 0, TIME
  local bursts = {}
  for rule = 1, #demand - 1 do
    local amount, main, burst = unpack(demand[rule + 1])
    local wait, blocker = 0, TIME
    if not demand[1] then wait, blocker = wait_for(main, amount) end
    bursts[rule] = 0
    if wait > 0 and burst and amount > 0 then
      local burst_wait, burst_blocker = wait_for(burst, amount)
      if burst_wait < wait or (burst_wait == wait and burst_blocker < blocker) then
        wait, blocker, bursts[rule] = burst_wait, burst_blocker, 1
      end
    end
    worst = max(worst, blocker)
    if wait > longest then longest, blamed = wait, rule end
  end
  if max_in_flight > 0 and #(account.slots or NONE) >= max_in_flight then worst = SLOT end
  return longest, blamed, worst, bursts
end

-- Each operation returns its reply, and whether it changed the account.
local operations = {}

function operations.take(demand, terms)
  local id, hold_for, max_in_flight, refundable, lease = unpack(terms or { 0, 0, 0, 0, 0 })
  local wait, blamed, blocker, bursts = judge(demand, max_in_flight)
  if wait > 0 or blocker > 0 then return { 0, wait, blamed, blocker }, false end

  local hold
  for rule, burst in ipairs(bursts) do
    local amount, quota = demand[rule + 1][1], demand[rule + 1][2 + burst]
    if amount > 0 and hold_for > 0 then
      hold = hold or { id = id, since = now, ends = now + hold_for, running = true, amounts = {} }
      account.holds, account.held = account.holds or {}, account.held or {}
      hold.amounts[quota[ID]], account.held[quota[ID]] = amount, quota
    elseif amount > 0 then
      spend(quota, now, amount, refundable == 1)
    end
  end
  if not terms then return 1, true end
  if hold then add_hold(hold) end
  if max_in_flight > 0 then
    account.slots = account.slots or {}
    table.insert(account.slots, { id = id, since = now, ends = now + lease })
  end
  if refundable == 1 then account.epoch = account.epoch or id end
  return { 1, hold and hold.ends or now, account.epoch or 0, unpack(bursts) }, true
end

function operations.settle(settlement)
  local id, stamp, epoch, changes, ending, slot_id = unpack(settlement)
  remove_by_id(account.slots, slot_id)
  local hold = remove_by_id(account.holds, id)
  for _, each in ipairs(changes) do
    local quota, change = each[1], each[2]
    local meter = account.meters[quota[ID]]
    if change > 0 then
      spend(quota, now, change, false)
    elseif hold then
      hold.amounts[quota[ID]] = hold.amounts[quota[ID]] + change
    elseif meter and epoch == (account.epoch or 0) then
      algorithm_of(quota).refund(meter, now, stamp, -change)
    end
  end
  if hold and ending == RETURNED then
    spend_hold(hold, now)
    return now, true
  elseif hold then
    hold.running = ending == RUNNING
    add_hold(hold)
  end
  return stamp, true
end

function operations.peek(demand)
  local wait, blamed, blocker = judge(demand, 0)
  local paused_for = account.pause and account.pause.ends - now or 0
  local reply = { wait, blamed, blocker, #(account.slots or NONE), paused_for }
  for rule = 2, #demand do
    local remaining, reset_after = 0, 0
    for role = 2, #demand[rule] do
      local quota = demand[rule][role]
      remaining = remaining + max(0, quota[SIZE] - used_of(quota))
      reset_after = max(reset_after, (wait_for(quota, quota[SIZE])))
    end
    table.insert(reply, remaining)
    table.insert(reply, reset_after)
  end
  return reply, false
end

function operations.pause(length)
  if now + length > (account.pause and account.pause.ends or now) then
    account.pause = { since = now, ends = now + length }
  end
  return 1, true
end

function operations.reset()
  account = { meters = {}, slots = account.slots, serial = account.serial }
  return 1, true
end

local function rewind()
  for _, meter in pairs(account.meters) do algorithm_of(meter.quota).rewind(meter, now) end
  for _, spans in ipairs({ account.holds or NONE, account.slots or NONE, { account.pause } }) do
    for _, span in ipairs(spans) do
      if span.since > now then span.since, span.ends = now, now + span.ends - span.since end
    end
  end
  if account.holds then table.sort(account.holds, ends_sooner) end
  account.epoch = nil
end

local function expiry()
  local latest = account.pause and account.pause.ends or now
  for _, meter in pairs(account.meters) do
    latest = max(latest, algorithm_of(meter.quota).expiry(meter, now))
  end
  if account.holds and account.holds[1] then
    local landed = max(latest, account.holds[#account.holds].ends)
    for _, quota in pairs(account.held) do
      local more = quota[ALGORITHM] == 'token_bucket' and floor(used_of(quota) / quota[RATE]) or 0
      latest = max(latest, landed + (1 + more) * quota[WINDOW])
    end
  end
  for _, slot in ipairs(account.slots or NONE) do latest = max(latest, slot.ends) end
  return min(latest, now + MAX_WAIT)
end

