#!lua flags=allow-oom,no-cluster
-- On Celery's broker: set the messages that are the blobs aside, as celery/take does with the oldest.
-- Their `list`, of that `step`, has about `skipped` older ones. The messages around them keep their order.
--
-- Returns those that were still there, as they were set aside, or nil if a worker is moving.
local movers = require('lib/celery/movers')
local args, blobs = require('lib/script').arguments(ARGV)

if redis.call('EXISTS', args.moving) == 1 or movers.current(args) then
  return false
end

local taken, from_nearer_end = {}, 2 * args.skipped < redis.call('LLEN', args.list) and -1 or 1
for message in blobs do
  if redis.call('LREM', args.list, from_nearer_end, message) == 1 then
    movers.set_aside(args, args.step, { message }, taken)
  end
end
return movers.lease(args, taken)
