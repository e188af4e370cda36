#!lua flags=no-writes
-- Read a page of the chunks of the task whose id is the blob, from `seq` on. A reader in another
-- `epoch` gets the current one from its start.
--
-- Returns nothing if the task does not stream. Else it returns the epoch, the codec, the chunks, and 1
-- if more follow.
local chunks = require('lib/results/chunks')
local ids = require('lib/ids')
local queue = require('lib/queue')
local script = require('lib/script')

local MAX_CHUNKS = 100

return script.run(KEYS, ARGV, function(q, args, blobs)
  local task = ids.find(q, blobs())
  if not (task and task.entry.options.stream) then
    return {}
  end
  local epoch, key, page = task.range.epoch or 0, chunks.key(q, task.entry, task.offset), {}
  local first, count = epoch == args.epoch and args.seq or 0, chunks.count(q, task.entry, task.offset)
  while first + #page < count and #page < MAX_CHUNKS and not queue.page_is_full(q) do
    page[#page + 1] = queue.counted(q, redis.call('LINDEX', key, queue.integer(first + #page)))
  end
  return { epoch, chunks.codec(task.entry), page, first + #page < count and 1 or 0 }
end)
