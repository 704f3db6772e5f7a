-- Loading an account of either format, and writing answers.

local function load()
  local stored = redis.call('HGET', hash.key, 'account')
  account = { at = now, meters = {} }
  if stored then
    local format, found = cmsgpack.unpack(stored)
    if format == FORMAT then
      account = found
    elseif type(format) == 'table' then
      upgrade_format_1(format)
    else
      error('the key has a newer format: upgrade throttle')
    end
  end
  if now < account.at then step_back() end
  advance()
  if account.learner then
    pcall(upgrade_learner, account.learner)
    account.learner = nil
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
  for name, each in pairs(value) do
    table.insert(parts, cjson.encode(name) .. ':' .. to_json(each))
  end
  return '{' .. table.concat(parts, ',') .. '}'
end

