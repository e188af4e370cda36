#!lua flags=allow-oom
-- Follow some routes whose tasks have ended without that. A record may have been evicted, or version
-- 0.1.0, which knew nothing of routes, may have cancelled or expired the task.
--
-- Returns the queue's neighbours.
--@include lib/results

for _, id in ipairs(call('HRANDFIELD', routes.ALL, PAGE)) do
  local record = not page_is_full() and (read_record(id) or refusal('error', 'crashed', 'Redis has lost the task'))
  if record and not record.ticket then
    routes.follow(id, routes.read(id), result_of(record.json), record.output)
  end
end
commit()
call('ZREMRANGEBYSCORE', deliveries.NEIGHBOURS, '-inf', integer(now))
return call('ZRANGE', deliveries.NEIGHBOURS, 0, -1)
