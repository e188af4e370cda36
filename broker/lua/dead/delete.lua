#!lua flags=allow-oom
-- Delete the dead letters whose serials are the blobs. Returns how many there were.
local dead_letters = require('lib/results/dead_letters')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, _, blobs)
  local deleted = 0
  for serial in blobs do
    deleted = deleted + dead_letters.delete(q, serial)
  end
  return deleted
end)
