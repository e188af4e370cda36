#!lua flags=allow-oom
-- Cancel the `ranges` of later stages whose chains have ended at their origin. Tasks that are still on
-- their way here find their places taken, in an entry of `total` tasks that is kept for a while.
local entries = require('lib/entries')
local outboxes = require('lib/results/outboxes')
local results = require('lib/results/results')
local script = require('lib/script')

local KEPT_MS = 60000

return script.run(KEYS, ARGV, function(q, args)
  for _, asked in ipairs(args.ranges) do
    local entry = entries.load(q, asked.entry) or entries.create(q, asked.entry, asked.total, '{}', {})
    results.fail(q, entry, asked.first, asked.count, entries.UNENDED, results.cancelled())
    for _, range in ipairs(entries.select(q, entry, asked.first, asked.count, { absent = true })) do
      range.state, entry.keep_until = 'freed', q.now + KEPT_MS
    end
  end
  outboxes.meet(q, args.source)
end)
