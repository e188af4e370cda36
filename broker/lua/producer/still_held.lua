#!lua flags=no-writes
-- Count the tasks of some `ranges` that were cancelled or purged, and that a live worker has yet to let go of.
local entries = require('lib/entries')
local script = require('lib/script')
local workers = require('lib/workers')

return script.run(KEYS, ARGV, function(q, args)
  local count = 0
  for _, asked in ipairs(args.ranges) do
    local entry = entries.load(q, asked.entry)
    for _, range in ipairs(entry and entry.ranges or {}) do
      local overlap = math.min(range.first + range.count, asked.first + asked.count) - math.max(range.first, asked.first)
      local is_recalled = range.purged or not entries.UNENDED[range.state]
      if overlap > 0 and is_recalled and range.worker and workers.is_live(q, range.worker) then
        count = count + overlap
      end
    end
  end
  return count
end)
