#!lua flags=allow-oom,no-cluster
-- On Celery's broker: set the oldest messages aside, where no Celery worker takes them, until
-- celery/release. One worker moves a queue's messages at a time, and a dead one's go first.
--
-- ARGV: the keys of the messages set aside and of their mover, the mover, its lease in ms, the most
-- to take, then Celery's lists in the order served.
-- Returns the messages, each behind the digit of its list, or nil if another worker is moving.
--@include lib/queue

local MOVING, MOVER, name, lease = unpack(ARGV, 1, 4)
local mover = call('HMGET', MOVER, 'name', 'until')
if mover[1] and mover[1] ~= name and tonumber(mover[2]) > now then
  return false
end

local taken = call('LRANGE', MOVING, 0, -1)
if #taken == 0 then
  local most, bytes = math.min(PAGE, tonumber(ARGV[5])), 0
  for at = 6, #ARGV do
    while #taken < most and bytes < PAGE_BYTES / 4 do
      local message = call('LINDEX', ARGV[at], -1)
      if not message then
        break
      end
      taken[#taken + 1], bytes = (at - 6) .. message, bytes + #message
      call('RPUSH', MOVING, taken[#taken])
      call('LTRIM', ARGV[at], 0, -2)
    end
  end
end
if #taken > 0 then
  call('HSET', MOVER, 'name', name, 'until', integer(now + lease))
end
return taken
