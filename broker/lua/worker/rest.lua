#!lua flags=allow-oom
-- Renew the lease of a worker that has nothing to do for this queue. This costs far less than a
-- heartbeat.
--
-- Returns 1, or 0 if the worker must send a heartbeat instead. That is so if its lease is gone, if
-- tasks are waiting, or if upkeep will have work within half a lease. A lease that is about to run out
-- is such work, so a worker also sends a heartbeat when its own lease has run low during an outage.
local flow = require('lib/scheduling/flow')
local queue = require('lib/queue')
local script = require('lib/script')

local call = redis.call

local SCHEDULES = { 'leases', 'delayed', 'timers', 'throttled', 'outboxes', 'jobs' }

return script.run(KEYS, ARGV, function(q, args)
  if not q.is_paused and q.totals.waiting + q.totals.deferred > 0 then
    return 0
  end
  local soon = queue.integer(q.now + args.lease_ms / 2)
  for _, name in ipairs(SCHEDULES) do
    if call('ZCOUNT', q.prefix .. name, '-inf', soon) > 0 then
      return 0
    end
  end
  if call('ZADD', q.prefix .. 'leases', 'XX', 'CH', queue.integer(q.now + args.lease_ms), args.worker) == 0 then
    return 0
  end
  queue.set(q, 'beat_at', queue.integer(q.now))
  flow.sample(q)
  return 1
end)
