-- Runs letters on the accounts in KEYS. ARGV[1] is JSON:
--
--   [owner, sender, lease, whether the client may send this twice, the stem of alerts' keys,
--    the server times between which the calendars hold or false, the distinct charges, letter...]
--
-- A letter is [serial, whether it must not repeat, part...], and a part is [the key's number, its
-- time or false for the server's, the operation, its arguments...]. wire.py has the rest.
--
-- The reply is JSON: [alerts that the client must deliver, the logs that it is to replay as [the
-- key's number, the log's, the log], each letter's outcome...]. An outcome is
-- a list of answers, null for a repeat, or an error's text. If the calendars do not hold, nothing
-- is done, and the reply is the server's time.

local MEMORY = 120e6 -- longer than redis-py's ten retries take
local ALERTS_TTL = 60000

local request = cjson.decode(ARGV[1])
local sender, may_repeat, valid, all_charges = request[2], request[4], request[6], request[7]
owner, lease = request[1], request[3]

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

local function take_in(part)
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
    lane = part[16] or 0,
  }
end

-- A batch's receipts are mostly the same, and writing a number is slow.
local last_receipt, last_json = NONE, nil
local function verdict_json(verdict)
  if type(verdict) ~= 'table' then return verdict and '1' or 'null' end
  for at = 1, max(#verdict, #last_receipt) do
    if verdict[at] ~= last_receipt[at] then
      last_receipt, last_json = verdict, to_json(verdict)
      break
    end
  end
  return last_json
end

local function take_together(letter)
  local takes, stop, answers = {}, nil, {}
  for at = 3, #letter do
    open(letter[at])
    local take = take_in(letter[at])
    take.refusal, take.payers = judge(take)
    takes[at], stop = take, stop or (take.refusal and take)
  end
  for at = 3, #letter do
    open(letter[at])
    local take, answer = takes[at], nil
    if not stop then
      answer = admit(take, take.payers)
    elseif take == stop then
      answer = refuse(take, take.refusal)
    else
      step_aside(take)
      answer = take.refusal and { 0, unpack(take.refusal) } or nil
    end
    answers[at - 2] = verdict_json(answer)
  end
  return answers
end

local function answers_to(letter)
  local name, answers = letter[3][3], {}
  if name == 'take' then return take_together(letter) end
  for at = 3, #letter do
    local part = letter[at]
    open(part)
    if name == 'peek' then
      answers[at - 2] = to_json(use.operations.peek(take_in(part)))
    else
      answers[at - 2] = to_json(use.operations[name](unpack(part, 4)))
    end
  end
  return answers
end

-- A sender's timer is about {its latest serial, outcomes by serial in case they are asked again}.
local function outcome_of(letter)
  open(letter[3])
  local first, serial = hash, letter[1]
  local is_peek = letter[3][3] == 'peek' or letter[3][3] == 'note'
  local known = account.timers and not is_peek and use.timers.get('sender', sender)
  if known and known[ABOUT][1] >= serial then return known[ABOUT][2][tostring(serial)] or 'null' end
  local outcome = '[' .. table.concat(answers_to(letter), ',') .. ']'
  if letter[2] or (may_repeat and not is_peek) then
    first.note = first.note or { 0, {} }
    first.note[1], first.note[2][tostring(serial)] = serial, may_repeat and outcome or nil
  end
  return outcome
end

local reply, undelivered, to_fold = { false, false }, {}, {}
for at = 8, #request do
  local succeeded, outcome = pcall(outcome_of, request[at])
  reply[at - 5] = succeeded and outcome
    or cjson.encode(type(outcome) == 'table' and outcome.err or outcome)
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
    for _, alerted in ipairs(hash.alerts or NONE) do
      -- On a cluster that key may be on another node.
      local inbox = string.format('%s%.0f', request[5], alerted)
      if type(redis.pcall('SADD', inbox, hash.key)) == 'number' then
        redis.call('PEXPIRE', inbox, ALERTS_TTL)
      else
        table.insert(undelivered, { inbox, hash.key })
      end
    end
  end
end
reply[1], reply[2] = to_json(undelivered), to_json(to_fold)
return '[' .. table.concat(reply, ',') .. ']'
