-- A streaming task's chunks, kept so that a reader can join late and a worker can resume.
--
-- One list has the chunks. A second, which no reader sees, has the private state after each.
local entries = require('lib/entries')
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local replies = require('lib/results/replies')

local chunks = {}

local call = redis.call

function chunks.key(q, entry, offset)
  return q.prefix .. 'chunks:' .. entries.address(entry, offset)
end

local function resume_key(q, entry, offset)
  return q.prefix .. 'resume:' .. entries.address(entry, offset)
end

-- As `label` in base/values/codec.py has it.
function chunks.codec(entry)
  return entry.options.codec == 'json' and 'json' or 'msgpack'
end

local function publish(q, names, entry, offset, chosen_id, fields, data)
  replies.publish(q, names, {
    entry = entry, first = offset, count = 1, ids = chosen_id, json = cjson.encode(fields),
    outputs = data and payloads.of_one(data),
  })
end

local function fields_of(entry, range, seq)
  return { 'status', 'chunk', 'codec', chunks.codec(entry), 'seq', queue.integer(seq), 'epoch', queue.integer(range.epoch or 0) }
end

function chunks.count(q, entry, offset)
  return call('LLEN', chunks.key(q, entry, offset))
end

function chunks.append(q, entry, range, offset, data, state)
  local seq = call('RPUSH', chunks.key(q, entry, offset), data) - 1
  call('RPUSH', resume_key(q, entry, offset), state)
  local chosen_id = entries.column(q, entry, 'ids', offset, 1)
  publish(q, replies.of(entry, range), entry, offset, chosen_id, fields_of(entry, range, seq), data)
end

-- Make the chunks so far void. The range has just this one task.
function chunks.restart(q, entry, range, epoch)
  range.epoch = epoch
  call('UNLINK', chunks.key(q, entry, range.first), resume_key(q, entry, range.first))
  local chosen_id = entries.column(q, entry, 'ids', range.first, 1)
  publish(q, replies.of(entry, range), entry, range.first, chosen_id, { 'status', 'restart', 'epoch', queue.integer(epoch) })
end

-- Send a task's chunks so far to a stream that has just asked for them.
function chunks.replay(q, name, task, id)
  for index, data in ipairs(call('LRANGE', chunks.key(q, task.entry, task.offset), '0', '-1')) do
    local fields = fields_of(task.entry, task.range, index - 1)
    publish(q, name, task.entry, task.offset, payloads.of_one(id), fields, queue.counted(q, data))
  end
end

function chunks.resume_states(q, entry, offset)
  return call('LRANGE', resume_key(q, entry, offset), '0', '-1')
end

-- Have the chunks of tasks that have ended expire.
function chunks.expire(q, entry, range, at)
  for offset = range.first, range.first + range.count - 1 do
    call('PEXPIREAT', chunks.key(q, entry, offset), queue.integer(at))
    call('UNLINK', resume_key(q, entry, offset))
  end
end

return chunks
