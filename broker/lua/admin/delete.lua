#!lua flags=allow-oom
-- Delete the keys that are the blobs, if their queue has no live worker and no task.
--
-- Returns 'served', 'tasks' or 'outboxes' if it refuses, and else nothing.
local flow = require('lib/scheduling/flow')
local queue = require('lib/queue')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, _, blobs)
  if queue.has_live_worker(q) then
    return 'served'
  elseif flow.unstarted(q) + q.totals.running + q.totals.forwarded > 0 then
    return 'tasks'
  elseif redis.call('EXISTS', q.prefix .. 'outboxes') == 1 then
    return 'outboxes'
  end
  for key in blobs do
    redis.call('UNLINK', key)
  end
end)
