#!lua flags=allow-oom
-- End the tasks whose ids are the blobs as cancelled. If one is running, its output will be fenced off.
--
-- Returns for each id, until the page is full, 'cancelled', 'ended' (in another way, before) or
-- 'missing'. If a worker holds the task unstarted, its entry's name and its offset follow.
local entries = require('lib/entries')
local ids = require('lib/ids')
local results = require('lib/results/results')
local script = require('lib/script')

local function cancel(q, task)
  if task.range.state == 'ended' then
    return { task.range.status == 'cancelled' and 'cancelled' or 'ended' }
  end
  results.fail(q, task.entry, task.offset, 1, entries.UNENDED, results.cancelled())
  local is_held = entries.range_at(task.entry, task.offset).worker
  return is_held and { 'cancelled', task.entry.name, task.offset } or { 'cancelled' }
end

return script.run(KEYS, ARGV, function(q, _, blobs)
  return ids.answer_each(q, blobs, { 'missing' }, function(task)
    return cancel(q, task)
  end)
end)
