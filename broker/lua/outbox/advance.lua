#!lua flags=allow-oom
-- Tell an origin that some `ranges` are about to be handed to their next stage.
--
-- Each has the number of that `stage`, and the `bytes` of its inputs there. It may have the `version` that
-- made them, as base/versions.py words it. Returns for each the first offset and the count of its parts that
-- go on. The others have ended, and must go no further.
local entries = require('lib/entries')
local outboxes = require('lib/results/outboxes')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args)
  local answers = {}
  for index, asked in ipairs(args.ranges) do
    local entry, parts = entries.load(q, asked.entry), {}
    for _, range in ipairs(entry and entries.select(q, entry, asked.first, asked.count, { forwarded = true }) or {}) do
      if asked.stage > range.stage then
        range.stage, range.bytes = asked.stage, outboxes.bytes_of_each(asked.bytes, asked.count)
      end
      if asked.version and not string.find(range.versions or '', asked.version, 1, true) then
        range.versions = range.versions and range.versions .. ' ' .. asked.version or asked.version
      end
      parts[#parts + 1] = { range.first, range.count }
    end
    answers[index] = parts
  end
  return answers
end)
