#!lua flags=allow-oom
-- Free the results, chunks and ids of tasks that have ended. With `cancel`, the others are cancelled
-- first.
--
-- Each blob is the first id of a run of neighbouring tasks, and `counts` has the length of each run.
-- Returns how many runs were done, which may be fewer than were sent.
local entries = require('lib/entries')
local ids = require('lib/ids')
local queue = require('lib/queue')
local results = require('lib/results/results')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  for index, count in ipairs(args.counts) do
    local id = blobs()
    local entry, first = ids.place_of(q, id)
    if entry and args.cancel then
      results.fail(q, entry, first, count, entries.UNENDED, results.cancelled())
    end
    if entry and entries.range_at(entry, first).state == 'ended' and entry.columns then
      ids.forget(q, id)
    end
    if entry then
      results.forget(q, entry, first, count)
    end
    if queue.page_is_full(q) then
      return index
    end
  end
  return #args.counts
end)
