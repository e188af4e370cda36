#!lua flags=allow-oom
-- Remove the results up to the serial `through` from the claimed outbox whose name is the blob, and
-- renew its lease. With `puts_off`, the last of them goes to its back, and so comes again when the lease ends.
--
-- Returns 1 if anything is left in it. Nothing is if another bridge has taken it over.
local entries = require('lib/entries')
local outboxes = require('lib/results/outboxes')
local payloads = require('lib/payloads')
local script = require('lib/script')

local function put_off(q, name, args)
  local message = outboxes.remove_through(q, name, args.through - 1)
  if not message or message.serial + message.delivered ~= args.through then
    return
  end
  local index, data = message.delivered, outboxes.data(q, name, 0)
  message.first, message.count = message.first + index, 1
  message.outputs = payloads.slice(payloads.new(message.offsets, data), index, 1)
  for _, column in ipairs({ 'ids', 'envelopes' }) do
    if (message[column] or '') ~= '' then
      message[column] = payloads.encode(payloads.slice(payloads.decode(message[column]), index, 1))
    end
  end
  outboxes.send(q, outboxes.CELERY, entries.decode_options(q, message.options_json), message, args.claim)
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  local name = blobs()
  if args.puts_off then
    put_off(q, name, args)
  end
  local left = outboxes.remove_through(q, name, args.through)
  outboxes.release(q, name, args.lease_ms, 0)
  return left and 1 or 0
end)
