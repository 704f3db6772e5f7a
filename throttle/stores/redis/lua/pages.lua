-- A sliding window's entries, numbered from 0 and packed into strings. Those from
-- `meter.tail_start` on are in `meter.tail`. The rest are in pages, each a field of the hash, so
-- that an operation loads only what it touches.

local ENTRY, ENTRY_BYTES, PAGE = '<ddd', 24, 16

-- Format 1 had no lifts.
local function with_lifts(entries)
  if #entries == PAGE * ENTRY_BYTES then return entries end
  return (entries:gsub(string.rep('.', 16), '%0\0\0\0\0\0\0\0\0'))
end

local function page_field(meter, number)
  return string.format('%d:%d', meter.serial, number)
end

-- Returns the string that has the entry, the bytes before it there, and the field if it is a page.
local function locate(meter, entry)
  if entry >= meter.tail_start then
    return meter.tail, ENTRY_BYTES * (entry - meter.tail_start)
  end
  local field = page_field(meter, floor(entry / PAGE))
  return get_field(field, with_lifts), ENTRY_BYTES * (entry % PAGE), field
end

local function end_of(meter)
  return meter.tail_start + #meter.tail / ENTRY_BYTES
end

-- Moves whole pages out of the tail, leaving it the latest entry.
local function spill(meter)
  while #meter.tail > PAGE * ENTRY_BYTES do
    if meter.head < meter.tail_start + PAGE then
      if not meter.serial then
        account.serial = (account.serial or 0) + 1
        meter.serial = account.serial
      end
      set_field(page_field(meter, meter.tail_start / PAGE), meter.tail:sub(1, PAGE * ENTRY_BYTES))
    end
    meter.tail, meter.tail_start = meter.tail:sub(PAGE * ENTRY_BYTES + 1), meter.tail_start + PAGE
  end
end

-- Deletes the pages from the head's up to that of entry `stop`.
local function drop_pages(meter, stop)
  if not meter.serial then return end
  for number = floor(meter.head / PAGE), floor(min(stop, meter.tail_start) / PAGE) - 1 do
    set_field(page_field(meter, number), false)
  end
end

