#!lua flags=allow-oom
-- Remove the tasks up to the serial `through` from the outbox whose name is the blob, and end its lease.
--
-- If the next message was refused, the outbox is due again after `pause_ms`, and all others of its
-- destination after `destination_pause_ms`. The queue that it is for becomes a `neighbour`.
local outboxes = require('lib/results/outboxes')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  local name = blobs()
  local header = outboxes.remove_through(q, name, args.through)
  if header and args.pause_ms > 0 then
    outboxes.mark_refused(q, name, header)
  end
  outboxes.release(q, name, args.pause_ms, args.destination_pause_ms)
  if args.neighbour then
    outboxes.meet(q, args.neighbour)
  end
end)
