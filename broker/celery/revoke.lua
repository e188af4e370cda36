#!lua flags=allow-oom
-- Remember revoked ids or stamps, since their messages may still lie in Celery's list, or be sent
-- later by a chain. The bounds are those that a Celery worker has for ids.
--
-- ARGV: the end of the set's name, then the ids or the stamps' digests.
--@include lib/queue

local REVOKED, KEPT_MS, MOST = prefix .. ARGV[1], 3 * 3600 * 1000, 50000
for at = 2, #ARGV do
  call('ZADD', REVOKED, integer(now + KEPT_MS), ARGV[at])
end
call('ZREMRANGEBYSCORE', REVOKED, '-inf', integer(now))
call('ZREMRANGEBYRANK', REVOKED, 0, -MOST - 1)
call('PEXPIRE', REVOKED, KEPT_MS)
