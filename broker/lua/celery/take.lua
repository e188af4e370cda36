#!lua flags=allow-oom,no-cluster
-- On Celery's broker: set up to `count` of the oldest messages aside, where no Celery worker takes them,
-- until celery/release. The `lists` are in the order served, and a dead mover's messages go first.
--
-- Returns the messages as they were set aside, or nil if another worker is moving.
local movers = require('lib/celery/movers')
local args = require('lib/script').arguments(ARGV)

if (movers.current(args) or args.mover) ~= args.mover then
  return false
end

local taken, bytes = redis.call('LRANGE', args.moving, 0, -1), 0
for index, list in ipairs(taken[1] and {} or args.lists) do
  local found = {}
  while #taken + #found < args.count and bytes < args.max_bytes do
    local message = redis.call('LINDEX', list, -1 - #found)
    if not message then
      break
    end
    found[#found + 1], bytes = message, bytes + #message
  end
  if found[1] then
    movers.set_aside(args, index - 1, found, taken)
    redis.call('LTRIM', list, 0, -1 - #found)
  end
end
return movers.lease(args, taken)
