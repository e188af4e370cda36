-- The streams to which results are sent.
--
-- An entry's reply names are kept in one string, with spaces between them. '{}' stands for the default
-- stream. Any other name that starts with a brace belongs to the private stream of a Python client.
-- Users cannot choose such a name.
--
-- A private stream gets results only while its client keeps it from expiring. So no results pile up for
-- a client that is gone, and a client that comes back looks its results up by their ids.
local entries = require('lib/entries')
local payloads = require('lib/payloads')
local queue = require('lib/queue')

local replies = {}

local call = redis.call

local OPEN_MS = '60000'
replies.MAX_BYTES = 65536

local function key_of(q, name)
  return name == '{}' and q.prefix .. 'results' or q.prefix .. 'results:' .. name
end

local function is_private(name)
  return string.find(name, '^{.+}') ~= nil
end

function replies.keep_open(q, name)
  if is_private(name) and call('PEXPIRE', key_of(q, name), OPEN_MS) == 0 then
    call('XADD', key_of(q, name), 'MAXLEN', '0', '*', '', '')
    call('PEXPIRE', key_of(q, name), OPEN_MS)
  end
end

-- The names of all streams that hear of a range.
function replies.of(entry, range)
  local names = entry.route.replies or ''
  return range.replies and names .. ' ' .. range.replies or names
end

-- Have a task's result sent to one more stream. Returns false if it goes there already, and nil if
-- the task has no room for another name.
function replies.add(q, task, name)
  local names = replies.of(task.entry, entries.range_at(task.entry, task.offset))
  if string.find(' ' .. names .. ' ', ' ' .. name .. ' ', 1, true) then
    return false
  elseif #names > replies.MAX_BYTES then
    return nil
  end
  local range = entries.select(q, task.entry, task.offset, 1, function() return true end)[1]
  range.replies = range.replies and range.replies .. ' ' .. name or name
  return true
end

-- These writes use pcall, since a reply key of another type must not stop the other results.
local function publish_to_public(q, key, message)
  local fields = cjson.decode(message.json)
  for index = 0, message.count - 1 do
    local id = message.ids and payloads.item(message.ids, index) or entries.address(message.entry, message.first + index)
    if message.outputs then
      redis.pcall('XADD', key, '*', 'id', id, 'output', payloads.item(message.outputs, index), unpack(fields))
    else
      redis.pcall('XADD', key, '*', 'id', id, unpack(fields))
    end
  end
  local kept_ms = q.limits.result_ttl_ms
  if type(redis.pcall('XTRIM', key, 'MINID', queue.integer(math.max(0, q.now - kept_ms)))) == 'number' then
    call('PEXPIRE', key, queue.integer(kept_ms))
  end
end

local function publish_to_private(key, message)
  local outputs = message.outputs or payloads.empty(message.count)
  redis.pcall('XADD', key, 'NOMKSTREAM', '*', 'fields', message.json,
    'address', entries.address(message.entry, message.first), 'ids', message.ids and payloads.encode(message.ids) or '',
    'offsets', outputs.offsets, 'data', outputs.data)
end

-- The message is of `count` tasks from `first` in an `entry`. It has their chosen `ids`, if any, the
-- fields that their results share as `json`, and any `outputs`.
function replies.publish(q, names, message)
  for name in string.gmatch(names, '[^ ]+') do
    if is_private(name) then
      publish_to_private(key_of(q, name), message)
    else
      publish_to_public(q, key_of(q, name), message)
    end
  end
end

return replies
