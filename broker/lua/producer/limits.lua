#!lua flags=no-writes
-- Returns the limits that are in force, as JSON.
local constants = require('constants')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q)
  return q.stored_limits or constants.DEFAULT_LIMITS
end)
