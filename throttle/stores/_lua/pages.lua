-- The script is pages.lua, algorithms.lua, ledger.lua and main.lua, joined in that order.
--
-- This part keeps a sliding window's entries, which are (stamp, running total) pairs numbered
-- from 0. Those from `meter.tail_start` on are in `meter.tail`. The rest are in pages, each a
-- field of the key's hash, so that an operation loads only what it touches.

local KEY = KEYS[1]
local PAGE = 16 -- entries
local floor, ceil, min, max, fmod = math.floor, math.ceil, math.min, math.max, math.fmod

local loaded_pages, changed_pages

local function page_field(serial, number)
  return serial .. ':' .. number
end

-- Returns the list that has the entry, and the index of its stamp there.
local function locate(meter, entry, to_change)
  if entry >= meter.tail_start then
    return meter.tail, 2 * (entry - meter.tail_start) + 1
  end
  local field = page_field(meter.serial, floor(entry / PAGE))
  loaded_pages = loaded_pages or {}
  local page = loaded_pages[field] or cmsgpack.unpack(redis.call('HGET', KEY, field))
  loaded_pages[field] = page
  if to_change then
    changed_pages = changed_pages or {}
    changed_pages[field] = page
  end
  return page, 2 * (entry % PAGE) + 1
end

local function entry_at(meter, entry)
  local items, at = locate(meter, entry)
  return items[at], items[at + 1]
end

local function end_of(meter)
  return meter.tail_start + #meter.tail / 2
end

local function drop_from(meter, entry)
  if entry < meter.tail_start then
    meter.tail, meter.tail_start = locate(meter, entry), entry - entry % PAGE
  end
  for at = #meter.tail, 2 * (entry - meter.tail_start) + 1, -1 do
    meter.tail[at] = nil
  end
end

-- Moves whole pages out of the tail, leaving it the latest entry.
local function spill(meter, account)
  while #meter.tail > 2 * PAGE do
    local page, rest = {}, {}
    for at, item in ipairs(meter.tail) do
      if at <= 2 * PAGE then page[at] = item else rest[at - 2 * PAGE] = item end
    end
    if meter.head < meter.tail_start + PAGE then
      if not meter.serial then
        account.serial = (account.serial or 0) + 1
        meter.serial = account.serial
      end
      changed_pages = changed_pages or {}
      changed_pages[page_field(meter.serial, meter.tail_start / PAGE)] = page
    end
    meter.tail, meter.tail_start = rest, meter.tail_start + PAGE
  end
end

-- `had` is what `pages_of` said of the meter when it was loaded.
local function pages_of(meter)
  return { meter.serial, floor(meter.head / PAGE), meter.tail_start / PAGE - 1 }
end

local function delete_unused_pages(had, meter)
  local kept = meter and meter.serial == had[1] and pages_of(meter) or { had[1], 0, -1 }
  for number = had[2], min(had[3], kept[2] - 1) do
    redis.call('HDEL', KEY, page_field(had[1], number))
  end
  for number = max(had[2], kept[3] + 1), had[3] do
    redis.call('HDEL', KEY, page_field(had[1], number))
  end
end

