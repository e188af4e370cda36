#!lua flags=allow-oom
-- Drop a page of the notices or the handovers in the outbox whose name is the blob, up to the serial
-- `through`. A chain whose handover is dropped ends as cancelled.
--
-- Returns how many tasks were dropped, and 1 if there are more.
local entries = require('lib/entries')
local outboxes = require('lib/results/outboxes')
local queue = require('lib/queue')
local results = require('lib/results/results')
local routes = require('lib/results/routes')
local script = require('lib/script')

-- Returns how many chains have ended by this.
local function end_chains(q, header, first, count)
  if header.route.origin then
    local stage = { name = header.name, count = header.total, route = header.route, options_json = header.options_json }
    stage.options = entries.decode_options(q, header.options_json)
    routes.send(q, stage, { first = first, count = count }, results.cancelled())
    return count
  end
  local entry = entries.load(q, header.name)
  return entry and results.fail(q, entry, first, count, { forwarded = true }, results.cancelled()) or 0
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  local name, dropped, has_more = blobs(), 0, false
  local _, kind = outboxes.read_name(name)
  outboxes.remove_through(q, name, args.through, function(header, index, count)
    dropped = dropped + (kind == 'stage' and end_chains(q, header, header.first + index, count) or count)
    has_more = dropped >= 512 or queue.page_is_full(q)
    return has_more
  end)
  outboxes.release(q, name, 0, 0)
  return { dropped, has_more and 1 or 0 }
end)
