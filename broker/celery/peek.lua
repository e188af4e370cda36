#!lua flags=allow-oom,no-cluster
-- On Celery's broker: read some messages of one list, oldest first. Those that are set aside count
-- as its oldest, since a worker keeps taking and returning the ones that find no room.
--
-- ARGV: the key of the messages set aside, the list's digit, the list, how many to skip, and the most
-- to read.
--@include lib/queue

local MOVING, digit, list = unpack(ARGV, 1, 3)
local skip, most, found = tonumber(ARGV[4]), tonumber(ARGV[5]), {}
for _, item in ipairs(call('LRANGE', MOVING, 0, -1)) do
  if string.sub(item, 1, 1) == digit then
    if skip > 0 then
      skip = skip - 1
    elseif #found < most then
      found[#found + 1] = string.sub(item, 2)
    end
  end
end
local rest = #found < most and call('LRANGE', list, #found - skip - most, -skip - 1) or {}
for index = #rest, 1, -1 do
  found[#found + 1] = rest[index]
end
return found
