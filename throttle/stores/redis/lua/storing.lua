-- Storing an account.
--
-- The field `account` holds two MessagePack values: the format's number, and the account. Format 1
-- had the account alone, so its script fails on the number instead of starting a second quota.

local FORMAT = 2
local INJECTED_CLOCK_TTL = 86400 * 1000 -- Such a clock may run slower than the server's.

-- Stores the account until `expiry`.
local function store(expiry)
  local key, lifetime = hash.key, min(expiry - now, MAX_WAIT)
  if lifetime <= 0 then return redis.call('UNLINK', key) end
  for _, meter in pairs(account.meters) do
    if meter.tail then spill(meter) end
  end
  if account.timers and not next(account.timers) then account.timers = nil end
  account.at = now
  -- The first write is one that a full server refuses, so that it refuses the batch whole.
  redis.call('HSET', key, 'account', cmsgpack.pack(FORMAT, account))
  local spare = hash.has_clock and INJECTED_CLOCK_TTL or 0
  redis.call('PEXPIRE', key, ceil(lifetime / 1000) + 1 + spare)
  for name in pairs(hash.changed) do
    local value = hash.loaded[name]
    if value then
      redis.call('HSET', key, name, type(value) == 'table' and cmsgpack.pack(value) or value)
    else
      redis.call('HDEL', key, name)
    end
  end
end

