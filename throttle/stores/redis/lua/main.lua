-- Runs requests on the accounts in KEYS. ARGV[1] is JSON:
--
--   [owner, sender, lease, whether the client may send this twice, the stem of notifications' keys,
--    the server times between which the calendars hold or false, the distinct charges, request...]
--
-- A request is [serial, whether it must not repeat, part...], and a part is [the key's number, its
-- time or false for the server's, the operation, its arguments...]. wire.py has the rest.
--
-- The reply is JSON: [notifications that the client must deliver, the logs that it is to replay as [the
-- key's number, the log's, the log], each request's response...]. A response is
-- a list of answers, null for a repeat, or an error's text. If the calendars do not hold, nothing
-- is done, and the reply is the server's time.

local MEMORY = 120e6 -- longer than redis-py's ten retries take
local NOTIFICATIONS_TTL = 60000

local call = cjson.decode(ARGV[1])
local sender, may_repeat, valid, all_charges = call[2], call[4], call[6], call[7]
owner, lease = call[1], call[3]

if valid and (server_time < valid[1] or server_time >= valid[2]) then
  return to_json(server_time)
end

local hashes = {}

local function open(part)
  hash = hashes[part[1]]
  if hash then
    account, now = hash.account, hash.now
    return
  end
  now = part[2] or server_time
  hash = { key = KEYS[part[1]], loaded = {}, changed = {}, now = now, has_clock = part[2] }
  load()
  hash.account, hashes[part[1]] = account, hash
end

local function acquire_in(part)
  local charges = all_charges[part[4]]
  return {
    costs = charges[1],
    exempt = charges[2],
    learns = charges[3],
    items = charges[4],
    call_id = part[5] or 0,
    hold = part[6] or 0,
    max_in_flight = part[7] or 0,
    refundable = part[8],
    learning = part[9],
    rules_age = part[10] or 0,
    role = part[11] or PASSES_BY,
    priority = part[12] or 0,
    waited = part[13] or 0,
    ahead = part[14],
    slots_ahead = part[15] or 0,
    subqueue = part[16] or 0,
  }
end

-- A batch's grants are mostly the same, and writing a number is slow.
local last_grant, last_json = NONE, nil
local function result_json(result)
  if type(result) ~= 'table' then return result and '1' or 'null' end
  for at = 1, max(#result, #last_grant) do
    if result[at] ~= last_grant[at] then
      last_grant, last_json = result, to_json(result)
      break
    end
  end
  return last_json
end

local function acquire_together(request)
  local acquires, stop, answers = {}, nil, {}
  for at = 3, #request do
    open(request[at])
    local acquire = acquire_in(request[at])
    acquire.rejection, acquire.payers = judge(acquire)
    acquires[at], stop = acquire, stop or (acquire.rejection and acquire)
  end
  for at = 3, #request do
    open(request[at])
    local acquire, answer = acquires[at], nil
    if not stop then
      answer = admit(acquire, acquire.payers)
    elseif acquire == stop then
      answer = reject(acquire, acquire.rejection)
    else
      step_aside(acquire)
      answer = acquire.rejection and { 0, unpack(acquire.rejection) } or nil
    end
    answers[at - 2] = result_json(answer)
  end
  return answers
end

local function answers_to(request)
  local name, answers = request[3][3], {}
  if name == 'acquire' then return acquire_together(request) end
  for at = 3, #request do
    local part = request[at]
    open(part)
    if name == 'inspect' then
      answers[at - 2] = to_json(use.operations.inspect(acquire_in(part)))
    else
      answers[at - 2] = to_json(use.operations[name](unpack(part, 4)))
    end
  end
  return answers
end

-- A sender's timer is about {its latest serial, responses by serial in case they are asked again}.
local function response_to(request)
  open(request[3])
  local first, serial = hash, request[1]
  local is_query = request[3][3] == 'inspect' or request[3][3] == 'set_fields'
  local known = account.timers and not is_query and use.timers.get('sender', sender)
  if known and known[ABOUT][1] >= serial then return known[ABOUT][2][tostring(serial)] or 'null' end
  local response = '[' .. table.concat(answers_to(request), ',') .. ']'
  if request[2] or (may_repeat and not is_query) then
    first.note = first.note or { 0, {} }
    first.note[1], first.note[2][tostring(serial)] = serial, may_repeat and response or nil
  end
  return response
end

local reply, undelivered, to_fold = { false, false }, {}, {}
for at = 8, #call do
  local succeeded, response = pcall(response_to, call[at])
  reply[at - 5] = succeeded and response
    or cjson.encode(type(response) == 'table' and response.err or response)
end

for key, each in pairs(hashes) do
  for number, log in pairs(each.to_fold or NONE) do table.insert(to_fold, { key, number, log }) end
  if each.is_changed then
    hash, account, now = each, each.account, each.now
    if hash.note then
      use.timers.pop('sender', sender)
      use.timers.add('sender', sender, now, now + MEMORY, hash.note)
    end
    store(expiry())
    for _, notified in ipairs(hash.notifications or NONE) do
      -- On a cluster that key may be on another node.
      local inbox = string.format('%s%.0f', call[5], notified)
      if type(redis.pcall('SADD', inbox, hash.key)) == 'number' then
        redis.call('PEXPIRE', inbox, NOTIFICATIONS_TTL)
      else
        table.insert(undelivered, { inbox, hash.key })
      end
    end
  end
end
reply[1], reply[2] = to_json(undelivered), to_json(to_fold)
return '[' .. table.concat(reply, ',') .. ']'
