#!lua flags=allow-oom
-- Order every live worker to reload. This replaces a reload that is under way.
--
-- ARGV: the reload's id, the new model or '', and its version or ''.
-- Returns nothing, or 'no_worker' if none is live.
--@include lib/reload

local known, workers = read_reload(), {}
if known and known.id == ARGV[1] then
  return nil
end
for _, worker in ipairs(live_workers()) do
  workers[worker[1]] = { step = 'waiting' }
end
if not next(workers) then
  return 'no_worker'
end
write_reload({ id = ARGV[1], model = ARGV[2], model_version = ARGV[3], phase = 'loading', workers = workers })
signal('heartbeat')
commit()
