#!lua flags=allow-oom
-- Tell where a queue's migration stands. With `stamp`, begin it if no worker of the old layout is live.
-- From then on, old versions refuse the queue for its layout, and this one for the field `migrating`.
--
-- Returns nil if there is nothing to migrate. Else it returns the count of steps that have been made,
-- and the workers that keep it from beginning.
local constants = require('constants')
local queue = require('lib/queue')
local script = require('lib/script')

local call = redis.call

return script.run(KEYS, ARGV, function(q, args)
  local layout, migrating, steps = unpack(call('HMGET', q.state, 'layout', 'migrating', 'migration_steps'))
  if migrating then
    return { tonumber(steps), {} }
  elseif not layout or layout == constants.LAYOUT then
    return nil
  elseif tonumber(layout) > tonumber(constants.LAYOUT) then
    return redis.error_reply('LAYOUT ' .. layout)
  end
  local live = call('ZRANGE', q.prefix .. 'leases', '(' .. queue.integer(q.now), '+inf', 'BYSCORE')
  if args.stamp and not live[1] then
    call('HSET', q.state, 'layout', constants.LAYOUT, 'migrating', layout, 'migration_steps', '0')
  end
  return { 0, live }
end, true)
