#!lua flags=no-writes
-- Read a page of the outbox whose name is the blob, from the message at `index` on. Their outputs are
-- left out unless the call is `with_data`.
local outboxes = require('lib/results/outboxes')
local queue = require('lib/queue')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  local name, messages = blobs(), {}
  while not queue.page_is_full(q) do
    local header = outboxes.header(q, name, args.index + #messages)
    if not header then
      break
    end
    messages[#messages + 1] = outboxes.reply_for(header, args.with_data and outboxes.data(q, name, args.index + #messages) or '')
  end
  return messages
end)
