-- A list of strings, such as the inputs of an entry, kept so that no script has to loop over them.
--
-- The list is a table with `data`, the strings joined, and `offsets`, which has where each string
-- starts and where the last one ends, in four bytes each. The first offset need not be 0, so a part
-- of a list is cut out without rewriting them. broker/payloads.py is the same in Python.
local payloads = {}

local WIDTH = 4

local function offset_at(list, index)
  return (struct.unpack('>I4', list.offsets, WIDTH * index + 1))
end

function payloads.new(offsets, data)
  return { offsets = offsets, data = data }
end

function payloads.of_one(text)
  return { offsets = struct.pack('>I4I4', 0, #text), data = text }
end

function payloads.of(texts)
  local ends = { 0 }
  for index = 1, #texts do
    ends[index + 1] = ends[index] + #texts[index]
  end
  return { offsets = struct.pack('>' .. string.rep('I4', #ends), unpack(ends)), data = table.concat(texts) }
end

function payloads.empty(count)
  return { offsets = string.rep('\0', WIDTH * (count + 1)), data = '' }
end

function payloads.count(list)
  return #list.offsets / WIDTH - 1
end

-- Indexes count from 0.
function payloads.length(list, index)
  return offset_at(list, index + 1) - offset_at(list, index)
end

local function data_of(list, first, count)
  local base = offset_at(list, 0)
  return string.sub(list.data, offset_at(list, first) - base + 1, offset_at(list, first + count) - base)
end

function payloads.item(list, index)
  return #list.offsets == 2 * WIDTH and list.data or data_of(list, index, 1)
end

function payloads.slice(list, first, count)
  if count == payloads.count(list) then
    return list
  end
  local offsets = string.sub(list.offsets, WIDTH * first + 1, WIDTH * (first + count + 1))
  return { offsets = offsets, data = data_of(list, first, count) }
end

-- What comes before the data when a list is stored as one string: its count and a label of one
-- line, each followed by a newline, and then the offsets.
function payloads.header(list, label)
  return string.format('%d\n', payloads.count(list)) .. label .. '\n' .. list.offsets
end

function payloads.encode(list, label)
  return payloads.header(list, label or '') .. list.data
end

-- Returns the list and its label.
function payloads.decode(text)
  local count, label, start = string.match(text, '^(%d+)\n([^\n]*)\n()')
  local data_start = start + WIDTH * (count + 1)
  return { offsets = string.sub(text, start, data_start - 1), data = string.sub(text, data_start) }, label
end

return payloads
