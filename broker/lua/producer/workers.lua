#!lua flags=no-writes
-- Returns the name and the counts of each live worker, and 1 if the queue is paused.
local script = require('lib/script')
local workers = require('lib/workers')

return script.run(KEYS, ARGV, function(q)
  return { workers.live_with(q, 'counts'), q.is_paused and 1 or 0 }
end)
