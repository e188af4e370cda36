#!lua flags=allow-oom
-- Cancel the tasks of one page that have not started, and the chains that have a stage to come.
-- lib/paging.lua describes the arguments.
--
-- Only its worker knows whether a held task has started. So a held range is only marked as purged here,
-- and the worker hands back those of its tasks that have not started.
--
-- Returns the cursor, how many tasks were cancelled, and each marked range as its entry's name, its
-- first offset and its count.
local entries = require('lib/entries')
local paging = require('lib/paging')
local queue = require('lib/queue')
local results = require('lib/results/results')
local script = require('lib/script')
local workers = require('lib/workers')

return script.run(KEYS, ARGV, function(q, args, blobs)
  local cancelled, marked = 0, {}
  local after, last = paging.visit(q, args, blobs, function(entry, is_met)
    local count = 0
    for _, range in ipairs(entries.select_all(q, entry, is_met)) do
      count = count + range.count
      if entry.options['then'] or not (range.worker and workers.is_live(q, range.worker)) then
        cancelled = cancelled + range.count
        results.finish(q, entry, range, results.cancelled())
      elseif range.state == 'held' and not range.purged then
        range.purged, marked[#marked + 1] = true, { entry.name, range.first, range.count }
        queue.signal(q, 'heartbeat')
      end
    end
    return count
  end)
  return { after, last, { cancelled, marked } }
end)
