#!lua flags=allow-oom
-- Remember the ids or stamps' digests that are the blobs in a `set` of lib/celery/celery.lua.
--
-- Returns 1 if one of them is an id that several tasks may have.
local celery = require('lib/celery/celery')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args)
  local members = { unpack(ARGV, 2) }
  celery.remember(q, args.set, members)
  return next(celery.recall(q, 'reused', members)) and 1 or 0
end)
