#!lua flags=allow-oom
-- Cancel the Celery tasks in a page that have one of the `stamps`, or one of the ids that are the
-- blobs. Those that have started go on unless the call is to `terminate` them.
--
-- lib/paging.lua describes the other arguments, and the reply.
local celery = require('lib/celery/celery')
local entries = require('lib/entries')
local ids = require('lib/ids')
local paging = require('lib/paging')
local results = require('lib/results/results')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  local revoked_ids = {}
  for id in blobs do
    revoked_ids[id] = true
  end

  local function is_revoked(entry, offset)
    local envelope = entries.column(q, entry, 'envelopes', offset, 1)
    for _, stamp in ipairs(envelope and celery.stamps_in(envelope.data) or {}) do
      if args.stamps[stamp] then
        return true
      end
    end
    return revoked_ids[ids.of(q, entry, offset)]
  end

  return { paging.visit(q, args, blobs, function(entry)
    for offset = 0, entry.route.celery and entry.count - 1 or -1 do
      if is_revoked(entry, offset) then
        results.fail(q, entry, offset, 1, args.terminate and entries.UNENDED or entries.UNSTARTED, results.cancelled())
      end
    end
    return entry.count
  end) }
end)
