#!lua flags=allow-oom
-- Remove a worker that is stopping. The tasks that it still holds go back to the front of the queue,
-- and spend no attempt.
--
-- Returns 1 when the worker is gone, or 0 if it holds more tasks and the call must be repeated.
local script = require('lib/script')
local workers = require('lib/workers')

return script.run(KEYS, ARGV, function(q, args)
  local _, is_gone = workers.remove(q, args.worker, workers.requeue)
  return is_gone and 1 or 0
end)
