#!lua flags=allow-oom
-- End the blocking reads of a queue's signals. A worker calls this when its read must name one more stream.
local queue = require('lib/queue')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q)
  queue.signal(q, 'interrupt')
end)
