#!lua flags=allow-oom
-- A worker stops: all that it still holds goes back to the front, at no cost to the tasks.
--
-- Returns 1 when it is gone, or 0 if the call must be repeated.
local script = require('lib/script')
local workers = require('lib/workers')

return script.run(KEYS, ARGV, function(q, args)
  local _, is_gone = workers.remove(q, args.worker, workers.give_back)
  return is_gone and 1 or 0
end)
