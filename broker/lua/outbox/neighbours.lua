#!lua flags=allow-oom
-- Returns the queues that have lately exchanged results with this one, and forgets the others.
local queue = require('lib/queue')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q)
  redis.call('ZREMRANGEBYSCORE', q.prefix .. 'neighbours', '-inf', queue.integer(q.now))
  return redis.call('ZRANGE', q.prefix .. 'neighbours', '0', '-1')
end)
