#!lua flags=no-writes
-- The built-in handler that the queue's limits name, or ''.
--@include lib/queue

return limits.built_in or ''
