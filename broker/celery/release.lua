#!lua flags=allow-oom,no-cluster
-- On Celery's broker: drop the messages that were set aside, but for those that found no room,
-- which return to the front of their lists. Only their latest mover can.
--
-- ARGV: the keys of the messages set aside and of their mover, the mover, the places (from 0, rising)
-- of those that return as JSON, 1 if they go to the back instead and the mover stays in charge for
-- its next page, then Celery's lists.
--@include lib/queue

local MOVING, MOVER = ARGV[1], ARGV[2]
if call('HGET', MOVER, 'name') ~= ARGV[3] then
  return
end
local places, to_back = call('EXISTS', MOVING) == 1 and cjson.decode(ARGV[4]) or {}, ARGV[5] == '1'
for index = 1, #places do
  local item = call('LINDEX', MOVING, places[to_back and index or #places + 1 - index])
  -- The app may have fewer priority_steps than when a dead worker set the message aside.
  local list = ARGV[6 + string.sub(item, 1, 1)] or ARGV[#ARGV]
  call(to_back and 'LPUSH' or 'RPUSH', list, string.sub(item, 2))
end
call('UNLINK', MOVING, to_back and MOVING or MOVER)
