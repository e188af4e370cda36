#!lua flags=allow-oom
-- Free a file, whole or not.
local files = require('lib/jobs/files')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args)
  files.remove(q, args.id, args.tenant)
  files.expire_index(q)
end)
