#!lua flags=allow-oom,no-cluster
-- On Celery's broker: read `count` messages of one `list`, oldest first, after it has skipped `skip`.
-- Those of its `step` that are set aside in `moving` count as its oldest, since a worker keeps taking
-- and returning the ones that find no room.
local args = require('lib/script').arguments(ARGV)

local skip, found = args.skip, {}
for _, item in ipairs(redis.call('LRANGE', args.moving, 0, -1)) do
  if tonumber(string.sub(item, 1, 1)) == args.step then
    if skip > 0 then
      skip = skip - 1
    elseif #found < args.count then
      found[#found + 1] = string.sub(item, 2)
    end
  end
end
local rest = #found < args.count and redis.call('LRANGE', args.list, #found - skip - args.count, -skip - 1) or {}
for index = #rest, 1, -1 do
  found[#found + 1] = rest[index]
end
return found
