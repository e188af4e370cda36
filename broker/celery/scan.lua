#!lua flags=no-writes,no-cluster
-- On Celery's broker: read a page of one list's messages, oldest first, from a cursor on.
--
-- ARGV: the list, how many messages lay before the cursor, and the newest of those.
-- Returns how many lie before it now, and the page.
--@include lib/queue

local list, skipped, last = ARGV[1], tonumber(ARGV[2]), ARGV[3]
if skipped > 0 and call('LINDEX', list, -skipped) ~= last then
  local newer = call('LPOS', list, last)
  skipped = newer and call('LLEN', list) - newer or 0
end

local page, bytes = {}, 0
while #page < PAGE and bytes < PAGE_BYTES / 4 do
  local message = call('LINDEX', list, -skipped - #page - 1)
  if not message then
    break
  end
  page[#page + 1], bytes = message, bytes + #message
end
return { skipped, page }
