#!lua flags=allow-oom
-- Look up the tasks whose ids are the blobs. A task whose ttl has run out is expired here, so that
-- happens even if no worker is running. If the stream `reply` is given, the tasks that have not ended
-- will also send their results there.
--
-- Returns an answer for each id, until the page is full. The answer is one of:
--   - nil, if the id is unknown;
--   - 'delayed', 'waiting', 'running' or 'forwarded';
--   - the result's fields as JSON, and its output.
local entries = require('lib/entries')
local ids = require('lib/ids')
local replies = require('lib/results/replies')
local results = require('lib/results/results')
local script = require('lib/script')
local workers = require('lib/workers')

local function look_up(q, task, reply)
  results.expire_if_late(q, task.entry)
  task.range = entries.range_at(task.entry, task.offset)
  if task.range.state == 'ended' then
    local json, output = results.read(q, task)
    return json and { json, output } or false
  elseif reply ~= '' then
    replies.add(q, task, reply)
  end
  return entries.UNENDED[task.range.state] and workers.status_of(q, task.range) or false
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  replies.keep_open(q, args.reply)
  return ids.answer_each(q, blobs, false, function(task)
    return look_up(q, task, args.reply)
  end)
end)
