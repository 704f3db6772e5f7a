-- The script is pages.lua, algorithms.lua, ledger.lua and main.lua, joined in that order.
--
-- This part keeps a sliding window's entries, which are (stamp, running total) pairs numbered
-- from 0 and packed into strings. Those from `meter.tail_start` on are in `meter.tail`. The rest
-- are in pages, each a field of the key's hash, so that an operation loads only what it touches.

local KEY = KEYS[1]
local ENTRY, ENTRY_BYTES, PAGE = '<dd', 16, 16
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max

local pages, changed_pages = {}, {} -- by field

local function page_field(serial, number)
  return string.format('%d:%d', serial, number)
end

-- Returns the string that has the entry, the bytes before it there, and the field if it is a page.
local function locate(meter, entry)
  if entry >= meter.tail_start then
    return meter.tail, ENTRY_BYTES * (entry - meter.tail_start)
  end
  local field = page_field(meter.serial, floor(entry / PAGE))
  pages[field] = pages[field] or redis.call('HGET', KEY, field)
  return pages[field], ENTRY_BYTES * (entry % PAGE), field
end

local function end_of(meter)
  return meter.tail_start + #meter.tail / ENTRY_BYTES
end

-- Moves whole pages out of the tail, leaving it the latest entry.
local function spill(meter, account)
  while #meter.tail > PAGE * ENTRY_BYTES do
    if meter.head < meter.tail_start + PAGE then
      if not meter.serial then
        account.serial = (account.serial or 0) + 1
        meter.serial = account.serial
      end
      local field = page_field(meter.serial, meter.tail_start / PAGE)
      changed_pages[field] = meter.tail:sub(1, PAGE * ENTRY_BYTES)
    end
    meter.tail, meter.tail_start = meter.tail:sub(PAGE * ENTRY_BYTES + 1), meter.tail_start + PAGE
  end
end

-- Returns the serial of a meter's pages, and the first and last number in use.
local function pages_of(meter)
  return meter.serial, floor(meter.head / PAGE), meter.tail_start / PAGE - 1
end

