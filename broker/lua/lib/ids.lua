-- Finding a task by its id.
--
-- An id that jitney has made is the task's address: its entry's name, a dot, and its offset. Any other
-- id has a key of its own that holds the address, and expires with the task's result.
local entries = require('lib/entries')
local payloads = require('lib/payloads')
local queue = require('lib/queue')

local ids = {}

local call = redis.call

local function keys_of(q, list)
  local keys = {}
  for index = 1, payloads.count(list) do
    keys[index] = q.prefix .. 'id:' .. payloads.item(list, index - 1)
  end
  return keys
end

local function place_at(q, address, is_indexed)
  local name, digits = string.match(address, '^(.+)%.(%d%d?)$')
  local entry, offset = name and not string.find(digits, '^0.') and entries.load(q, name), tonumber(digits)
  if entry and offset < entry.count and (is_indexed or not (entry.columns and entry.columns.ids)) then
    return entry, offset
  end
end

local function task_at(q, entry, offset)
  local range = entry and entries.range_at(entry, offset)
  if range and (entries.UNENDED[range.state] or range.state == 'ended' and range.expires > q.now) then
    return { entry = entry, offset = offset, range = range }
  end
end

-- The entry and the offset that an id stands for, whatever has become of the task, or nothing.
function ids.place_of(q, id)
  local address = call('GET', q.prefix .. 'id:' .. id)
  return place_at(q, address or id, address)
end

-- The task's `entry`, `offset` and `range`, or nil if it is unknown, freed or past its time.
function ids.find(q, id)
  return task_at(q, ids.place_of(q, id))
end

-- The same for a list of ids. The answer has the known ones under their indexes, from 0.
function ids.find_all(q, list)
  local found = {}
  for index, address in ipairs(call('MGET', unpack(keys_of(q, list)))) do
    found[index - 1] = task_at(q, place_at(q, address or payloads.item(list, index - 1), address))
  end
  return found
end

function ids.of(q, entry, offset)
  local chosen = entries.column(q, entry, 'ids', offset, 1)
  return chosen and chosen.data or entries.address(entry, offset)
end

-- Put a range's chosen ids, if it has any, in the index.
function ids.register(q, entry, range)
  local chosen = entries.column(q, entry, 'ids', range.first, range.count)
  if chosen then
    local words = {}
    for index, key in ipairs(keys_of(q, chosen)) do
      words[2 * index - 1], words[2 * index] = key, entries.address(entry, range.first + index - 1)
    end
    call('MSET', unpack(words))
  end
end

-- Have a range's chosen ids expire. One that a later task has taken over, as Celery's may, stays.
function ids.expire(q, entry, range, at)
  local chosen = entries.column(q, entry, 'ids', range.first, range.count)
  if chosen then
    local keys, time = keys_of(q, chosen), queue.integer(at)
    for index, address in ipairs(call('MGET', unpack(keys))) do
      if address == entries.address(entry, range.first + index - 1) then
        call('PEXPIREAT', keys[index], time)
      end
    end
  end
end

function ids.forget(q, id)
  call('DEL', q.prefix .. 'id:' .. id)
end

-- Make a list of answers, one for each id that `blobs` gives, until the page is full. A task that is
-- found gets what `answer` returns for it, and an unknown id gets `if_missing`.
function ids.answer_each(q, blobs, if_missing, answer)
  local answers = {}
  for id in blobs do
    local task = ids.find(q, id)
    answers[#answers + 1] = task and answer(task) or if_missing
    if queue.page_is_full(q) then
      break
    end
  end
  return answers
end

return ids
