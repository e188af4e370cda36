#!lua flags=allow-oom,no-cluster
-- On Celery's result backend: store results and wake their callers, as Celery's own backend
-- does. A success is never overwritten.
--
-- ARGV: for each result its key, its JSON, and how long it is kept in ms, or 0 for ever.
--@include lib/queue

for at = 1, #ARGV, 3 do
  local key, result, kept_ms = unpack(ARGV, at, at + 2)
  local head = redis.pcall('GETRANGE', key, 0, 20)
  if type(head) ~= 'string' or not string.find(head, '^{"status": ?"SUCCESS"') then
    if kept_ms == '0' then
      call('SET', key, result)
    else
      call('SET', key, result, 'PX', kept_ms)
    end
    call('PUBLISH', key, result)
  end
end
