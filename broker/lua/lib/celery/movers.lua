-- The lease of the one worker that moves a queue's messages out of Celery's lists. It lies on Celery's
-- broker.
--
-- That worker is the `mover` in the hash `args.lease`. Until its messages are admitted, it keeps them
-- in the list `args.moving`. Each starts with one digit there, for the priority step of the list that
-- it came from.
local queue = require('lib/queue')

local movers = {}

local call = redis.call

local function now()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The mover whose lease has not ended, or nil.
function movers.current(args)
  local lease = call('HMGET', args.lease, 'name', 'until')
  return lease[1] and tonumber(lease[2]) > now() and lease[1] or nil
end

-- They are also added to `taken`, as they were set aside.
function movers.set_aside(args, step, messages, taken)
  local first = #taken + 1
  for _, message in ipairs(messages) do
    taken[#taken + 1] = step .. message
  end
  call('RPUSH', args.moving, unpack(taken, first))
end

-- Put the caller in charge for `args.lease_ms` if it has taken any messages, and return those.
function movers.lease(args, taken)
  if taken[1] then
    call('HSET', args.lease, 'name', args.mover, 'until', queue.integer(now() + args.lease_ms))
  end
  return taken
end

return movers
