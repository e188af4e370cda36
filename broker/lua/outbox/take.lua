#!lua flags=allow-oom
-- Lease the outbox that is due next, of one `destination` or else of any queue, and read its first page.
-- A message that has been refused is a page by itself.
--
-- Returns the outbox's name and the messages, or nil and the ms until one is due or -1.
local outboxes = require('lib/results/outboxes')
local queue = require('lib/queue')
local script = require('lib/script')

local MAX_MESSAGES, MAX_TASKS = 128, 1024

return script.run(KEYS, ARGV, function(q, args)
  local name, due = outboxes.lease(q, args.destination, args.lease_ms)
  if not name then
    return { false, due and math.max(0, due - q.now) or -1 }
  end
  local messages, tasks = {}, 0
  while #messages < MAX_MESSAGES and tasks < MAX_TASKS and not queue.page_is_full(q) do
    local header = outboxes.header(q, name, #messages)
    if not header then
      break
    end
    messages[#messages + 1] = outboxes.reply_for(header, outboxes.data(q, name, #messages))
    tasks = header.was_refused and MAX_TASKS or tasks + header.count
  end
  return { name, messages }
end)
