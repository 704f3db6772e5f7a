-- From what earlier releases stored to today's account. docs/formats.md has the formats.

local function upgrade_format_1(old)
  account = { at = old.at, meters = old.meters, serial = old.serial }
  account.pause, account.epoch = old.pause, old.epoch
  for _, meter in pairs(old.meters) do
    meter.rate, meter.quota = meter.quota, nil
    if meter.tail then meter.tail = with_lifts(meter.tail) end
    if meter.closes then meter.opened = meter.closes - meter.rate[WINDOW] end
  end
  for _, rate in pairs(old.held or NONE) do use.holds.track(rate) end
  for _, hold in ipairs(old.holds or NONE) do
    use.holds.add(hold.id, hold.since, hold.ends, { hold.running, hold.amounts })
  end
  for _, slot in ipairs(old.slots or NONE) do
    use.timers.add('slot', slot.id, slot.since, slot.ends, false)
  end
end

-- 0.2 kept one learner, where there are now scopes.
local function upgrade_learner(old)
  local found, pacer = {}, old.pacer
  for _, quota in ipairs(old.beliefs) do
    local bucket = { quota.level, quota.at, quota.rate, quota.limit, false }
    if quota.rate == 0 then
      local rate = max(quota.limit, 1) / max(quota.longest, quota.window, 1)
      bucket = { max(quota.level, 0), quota.reset_at, rate, max(quota.limit - 1, 0), true }
    end
    table.insert(found, { 'quota', bucket, false, quota.name, quota.unit, quota.average })
  end
  if pacer.plateau > 0 and pacer.rate > 0 then
    table.insert(found, { 'pace', { 0, old.active_at, pacer.rate, 1, false }, false, '', '', 1 })
  end
  use.learning.adopt(old.origin, old.active_at, pacer.blocked_until, found)
end

