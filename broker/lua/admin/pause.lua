#!lua flags=allow-oom
-- Pause or resume a queue. While it is paused, a pull brings nothing, and its worker hands back what
-- it has not started.
local queue = require('lib/queue')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args)
  if args.paused then
    queue.set(q, 'paused', '1')
  else
    redis.call('HDEL', q.state, 'paused')
  end
  queue.signal(q, 'work')
end)
