#!lua flags=no-writes
-- List a page of the tasks that have not ended. lib/paging.lua describes the arguments. With `wanted`,
-- only tasks of that status are listed.
--
-- Returns the cursor, and for each range its entry's name, its first offset, its status,
-- the time from which its age counts, its options, its chosen ids, and the offsets and the data of its
-- inputs. These are empty unless the call is `with_inputs`.
local entries = require('lib/entries')
local indexes = require('lib/indexes')
local paging = require('lib/paging')
local payloads = require('lib/payloads')
local script = require('lib/script')
local workers = require('lib/workers')

return script.run(KEYS, ARGV, function(q, args, blobs)
  local listed = {}
  local after, last = paging.visit(q, args, blobs, function(entry, is_met)
    local count = 0
    for _, range in ipairs(entry.ranges) do
      local status = is_met(range) and workers.status_of(q, range)
      if status and (args.wanted == '' or status == args.wanted) then
        local inputs = args.with_inputs and entries.inputs(q, range, range.first, range.count) or payloads.empty(range.count)
        listed[#listed + 1] = {
          entry.name, range.first, status, indexes.age_from(range), entry.options_json,
          entries.encoded_column(q, entry, 'ids', range.first, range.count), inputs.offsets, inputs.data,
        }
        count = count + range.count
      end
    end
    return count
  end)
  return { after, last, listed }
end)
