#!lua flags=allow-oom
-- Leave an order for a worker. It stays until the next one, or until the worker is gone.
--
-- The blobs are the worker and the order.
local queue = require('lib/queue')
local script = require('lib/script')
local workers = require('lib/workers')

return script.run(KEYS, ARGV, function(q, _, blobs)
  local worker, order = blobs(), blobs()
  if redis.call('ZSCORE', q.prefix .. 'leases', worker) then
    redis.call('HSET', workers.key(q, worker), 'order', order)
    queue.signal(q, 'heartbeat')
  end
end)
