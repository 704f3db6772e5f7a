-- Loads the account in the hash KEYS[1], applies one operation, and stores it again.
--
-- ARGV[1] is JSON: [operation, the time or false for the server's, its arguments...].
-- A client that may send a request twice adds KEYS[2], where the reply to its latest change is
-- kept, and ARGV[2], the request's serial.
--
-- Replies: take gives 1, or with terms {1, stamp, epoch, bursts...}, or {0, wait, rule, blocker};
-- peek gives {wait, rule, blocker, in flight, paused for, then remaining and reset for each rule};
-- settle gives the stamp.

local FIELD = 'account'
local REPLY_TTL = 120 * 1000 -- longer than redis-py's ten retries take
local INJECTED_CLOCK_TTL = 86400 * 1000 -- Such a clock may run slower than the server's.

local serial = KEYS[2] and tonumber(ARGV[2])
local earlier = serial and redis.call('GET', KEYS[2])
if earlier then
  local earlier_serial, reply = cmsgpack.unpack(earlier)
  -- A request older than that one has been given up on, so nobody reads its reply.
  if earlier_serial >= serial then return reply end
end

local request = cjson.decode(ARGV[1])
now = request[2]
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1e6 + time[2]
end

local stored = redis.call('HGET', KEY, FIELD)
account = stored and cmsgpack.unpack(stored) or { at = now, meters = {} }
local had_pages
for id, meter in pairs(account.meters) do
  if meter.serial then
    had_pages = had_pages or {}
    had_pages[id] = { pages_of(meter) }
  end
end

local stepped_back = now < account.at
if stepped_back then rewind() end
advance()
local reply, changed = operations[request[1]](request[3], request[4])
if not changed and not stepped_back then return reply end

-- The first write is one that a full server refuses, so that it refuses the operation whole.
if serial and changed then
  redis.call('SET', KEYS[2], cmsgpack.pack(serial, reply), 'PX', REPLY_TTL)
end
local lifetime = expiry() - now
if lifetime <= 0 then
  redis.call('UNLINK', KEY)
  return reply
end
for _, meter in pairs(account.meters) do
  if meter.tail then spill(meter, account) end
end
account.at = now
redis.call('HSET', KEY, FIELD, cmsgpack.pack(account))
redis.call('PEXPIRE', KEY, ceil(lifetime / 1000) + 1 + (request[2] and INJECTED_CLOCK_TTL or 0))
for field, page in pairs(changed_pages) do redis.call('HSET', KEY, field, page) end
for id, had in pairs(had_pages or NONE) do
  local meter, first, last = account.meters[id], 0, -1
  if meter and meter.serial == had[1] then first, last = select(2, pages_of(meter)) end
  for number = had[2], min(had[3], first - 1) do
    redis.call('HDEL', KEY, page_field(had[1], number))
  end
  for number = max(had[2], last + 1), had[3] do
    redis.call('HDEL', KEY, page_field(had[1], number))
  end
end
return reply
