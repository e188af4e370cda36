-- How every script is run.
--
-- KEYS[1] is the queue's state. Every other key shares its prefix, and so its Cluster slot. KEYS[2]
-- never exists: a Cluster refuses a script up front if a declared key is missing while the slot
-- moves, so no script can fail halfway on a key that has already left.
--
-- ARGV[1] has the script's named arguments as msgpack. The rest are its blobs.
local queue = require('lib/queue')

local script = {}

-- Returns the named arguments, and a function that gives the next blob each time it is called.
function script.arguments(argv)
  local at = 1
  return cmsgpack.unpack(argv[1]), function()
    at = at + 1
    return argv[at]
  end
end

-- Lua has no rollback, so most writes wait until the script has done all else. A module is required
-- here only if the script has used it, since loading one costs time.
local function commit(q)
  if q.keys_to_review then
    require('lib/results/cache').commit(q)
  end
  if next(q.jobs) then
    require('lib/jobs/job_rows').commit(q)
  end
  if q.changed_entries[1] then
    require('lib/indexes').commit(q)
  end
  if next(q.tenants) then
    require('lib/scheduling/tenants').commit(q)
  end
  if q.usage then
    require('lib/usage/usage').commit(q)
  end
  queue.commit(q)
end

-- Call `work` with the open queue, the arguments and the blobs, and commit what it has changed.
-- The reply is what it returns. If that is a function, it is called after the commit to get the reply.
function script.run(keys, argv, work, is_migration)
  local q, fault = queue.open(keys[1], is_migration)
  if not q then
    return redis.error_reply(fault)
  end
  local reply = work(q, script.arguments(argv))
  commit(q)
  if type(reply) == 'function' then
    return reply()
  end
  return reply
end

return script
