-- Loading and storing an account, and writing answers.
--
-- The field `account` holds two MessagePack values: the format's number, and the account. Format 1
-- had the account alone, so its script fails on the number instead of starting a second quota.

local FORMAT = 2
local INJECTED_CLOCK_TTL = 86400 * 1000 -- Such a clock may run slower than the server's.

local function upgrade(old)
  account = { at = old.at, meters = old.meters, serial = old.serial, pause = old.pause, epoch = old.epoch }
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

local function load()
  local stored = redis.call('HGET', hash.key, 'account')
  account = { at = now, meters = {} }
  if stored then
    local format, found = cmsgpack.unpack(stored)
    if format == FORMAT then
      account = found
    elseif type(format) == 'table' then
      upgrade(format)
    else
      error('the key has a newer format: upgrade throttle')
    end
  end
  if now < account.at then rewind() end
  advance()
end

local function store()
  local key, lifetime = hash.key, expiry() - now
  if lifetime <= 0 then return redis.call('UNLINK', key) end
  for _, meter in pairs(account.meters) do
    if meter.tail then spill(meter) end
  end
  if account.timers and not next(account.timers) then account.timers = nil end
  account.at = now
  -- The first write is one that a full server refuses, so that it refuses the batch whole.
  redis.call('HSET', key, 'account', cmsgpack.pack(FORMAT, account))
  redis.call('PEXPIRE', key, ceil(lifetime / 1000) + 1 + (hash.has_clock and INJECTED_CLOCK_TTL or 0))
  for name in pairs(hash.changed) do
    local value = hash.loaded[name]
    if value then
      redis.call('HSET', key, name, type(value) == 'table' and cmsgpack.pack(value) or value)
    else
      redis.call('HDEL', key, name)
    end
  end
end

-- cjson would keep only 14 digits of a number.
local function to_json(value)
  local kind = type(value)
  if kind == 'number' then return string.format('%.17g', value) end
  if kind ~= 'table' then return value == nil and 'null' or cjson.encode(value) end
  local parts = {}
  if value[1] ~= nil or not next(value) then
    for at = 1, #value do parts[at] = to_json(value[at]) end
    return '[' .. table.concat(parts, ',') .. ']'
  end
  for name, each in pairs(value) do table.insert(parts, cjson.encode(name) .. ':' .. to_json(each)) end
  return '{' .. table.concat(parts, ',') .. '}'
end

