#!lua flags=no-writes,no-cluster
-- On Celery's broker: read a page of the messages in one `list`, oldest first, from a cursor on.
-- `skipped` messages lay before the cursor, and the blob is the newest of those.
--
-- Returns how many lie before it now, and the page.
local args, blobs = require('lib/script').arguments(ARGV)

local list, skipped, last = args.list, args.skipped, blobs()
if skipped > 0 and redis.call('LINDEX', list, -skipped) ~= last then
  local newer = redis.call('LPOS', list, last)
  skipped = newer and redis.call('LLEN', list) - newer or 0
end

local page, bytes = {}, 0
while #page < args.count and bytes < args.max_bytes do
  local message = redis.call('LINDEX', list, -skipped - #page - 1)
  if not message then
    break
  end
  page[#page + 1], bytes = message, bytes + #message
end
return { skipped, page }
