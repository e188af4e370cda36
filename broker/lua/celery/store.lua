#!lua flags=allow-oom,no-cluster
-- On Celery's result backend: store results and wake their callers, as Celery's own backend
-- does. A success is never overwritten.
--
-- The blobs are each result's key and JSON. `kept_s` says how long each is kept, with 0 for ever.
local args, blobs = require('lib/script').arguments(ARGV)

for _, kept_s in ipairs(args.kept_s) do
  local key, result = blobs(), blobs()
  local head = redis.pcall('GETRANGE', key, '0', '20')
  if type(head) ~= 'string' or not string.find(head, '^{"status": ?"SUCCESS"') then
    if kept_s == 0 then
      redis.call('SET', key, result)
    else
      redis.call('SET', key, result, 'EX', string.format('%d', kept_s))
    end
    redis.call('PUBLISH', key, result)
  end
end
