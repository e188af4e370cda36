#!lua flags=allow-oom
-- End forwarded `ranges` with the results of their last stages. Tasks that were cancelled, or that have
-- their results already, are no longer forwarded.
--
-- The blobs are, for each range, its result's fields, and the offsets and the data of its outputs.
local entries = require('lib/entries')
local outboxes = require('lib/results/outboxes')
local payloads = require('lib/payloads')
local results = require('lib/results/results')
local routes = require('lib/results/routes')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  for _, returned in ipairs(args.ranges) do
    local entry, json, outputs = entries.load(q, returned.entry), blobs(), payloads.new(blobs(), blobs())
    for _, range in ipairs(entry and entries.select(q, entry, returned.first, returned.count, { forwarded = true }) or {}) do
      results.finish(q, entry, range, {
        status = returned.status, names_queue = true,
        json = range.versions and returned.status == 'ok' and routes.with_field(json, 'earlier_versions', range.versions) or json,
        outputs = returned.status == 'ok' and payloads.slice(outputs, range.first - returned.first, range.count) or nil,
      })
    end
  end
  outboxes.meet(q, args.source)
end)
