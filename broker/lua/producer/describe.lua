#!lua flags=no-writes
-- Tell about the task whose id is the blob, or return nil if it has ended or is unknown.
--
-- Returns its entry's name, its offset, the later stage that it has got to or 0, its options as JSON,
-- its own trace context or '', and the ms that are left of its delay, and of its ttl or else nil.
local entries = require('lib/entries')
local ids = require('lib/ids')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, _, blobs)
  local task = ids.find(q, blobs())
  if not (task and entries.UNENDED[task.range.state]) then
    return nil
  end
  local entry, traceparent = task.entry, entries.column(q, task.entry, 'traceparents', task.offset, 1)
  return {
    entry.name, task.offset, task.range.stage or 0, entry.options_json, traceparent and traceparent.data or '',
    math.max(0, task.range.since - q.now), entry.deadline and math.max(0, entry.deadline - q.now) or false,
  }
end)
