#!lua flags=allow-oom,no-cluster
-- On Celery's broker: drop the messages that were set aside, but for those at the places `returning`
-- (from 0, rising), which go to the front of their `lists`. Only their latest mover can do so.
-- With `to_back` they go to the back instead, and the mover stays in charge for its next page.
local args = require('lib/script').arguments(ARGV)

if redis.call('HGET', args.lease, 'name') ~= args.mover then
  return
end
local places = redis.call('EXISTS', args.moving) == 1 and args.returning or {}
for index = 1, #places do
  local item = redis.call('LINDEX', args.moving, places[args.to_back and index or #places + 1 - index])
  -- The app may have fewer priority_steps than when a dead worker set the message aside.
  local list = args.lists[1 + string.sub(item, 1, 1)] or args.lists[#args.lists]
  redis.call(args.to_back and 'LPUSH' or 'RPUSH', list, string.sub(item, 2))
end
redis.call('UNLINK', args.moving, args.to_back and args.moving or args.lease)
