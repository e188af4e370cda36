#!lua flags=allow-oom
-- Forget results that have been delivered, and their requests.
--
-- ARGV: the reply stream, how many entry ids follow, those, then the tasks' ids.

local last = 2 + ARGV[2]
local entries = { unpack(ARGV, 3, last) }
bulk('XACK', ARGV[1], entries, GROUP)
bulk('XDEL', ARGV[1], entries)
bulk('HDEL', prefix .. 'celery:requests', { unpack(ARGV, last + 1) })
