#!lua flags=allow-oom,no-cluster
-- On Celery's broker: set chosen messages aside, as celery/take does with the oldest. The messages
-- around them keep their order.
--
-- ARGV: the keys of the messages set aside and of their mover, the mover, its lease in ms, the list's
-- digit, the list, about how many older messages it holds, then the chosen ones.
-- Returns those that were still there, each behind the digit, or nil if another worker is moving.
--@include lib/queue

local MOVING, MOVER, name, lease, digit, list, older = unpack(ARGV, 1, 7)
if call('EXISTS', MOVING) == 1 or (tonumber(call('HGET', MOVER, 'until')) or 0) > now then
  return false
end

local taken, from_nearer_end = {}, 2 * older < call('LLEN', list) and -1 or 1
for at = 8, #ARGV do
  if call('LREM', list, from_nearer_end, ARGV[at]) == 1 then
    taken[#taken + 1] = digit .. ARGV[at]
    call('RPUSH', MOVING, taken[#taken])
  end
end
if #taken > 0 then
  call('HSET', MOVER, 'name', name, 'until', integer(now + lease))
end
return taken
