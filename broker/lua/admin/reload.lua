#!lua flags=allow-oom
-- Order every live worker to reload. This replaces a reload that is under way.
--
-- Returns nothing, or 'no_worker' if none is live.
local queue = require('lib/queue')
local reload = require('lib/reload')
local script = require('lib/script')
local workers = require('lib/workers')

return script.run(KEYS, ARGV, function(q, args)
  local known, steps = reload.read(q), {}
  if known and known.id == args.id then
    return nil
  end
  for _, worker in ipairs(workers.live_with(q, 'counts')) do
    steps[worker[1]] = { step = 'waiting' }
  end
  if not next(steps) then
    return 'no_worker'
  end
  reload.write(q, { id = args.id, model = args.model, model_version = args.model_version, phase = 'loading', workers = steps })
  queue.signal(q, 'heartbeat')
end)
