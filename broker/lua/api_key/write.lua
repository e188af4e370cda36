#!lua flags=allow-oom
-- Store the record of the gateway's key `id`, or delete it if the blob is empty, and log that change
-- for the gateways. A key can be revoked even while Redis is full.
local script = require('lib/script')

-- A gateway that has missed more changes than this reads all the records again.
local KEPT_CHANGES = '1000'

local args, blobs = script.arguments(ARGV)
local prefix, record = string.sub(KEYS[1], 1, -#'state' - 1), blobs()
if record == '' then
  redis.call('HDEL', prefix .. 'records', args.id)
else
  redis.call('HSET', prefix .. 'records', args.id, record)
end
redis.call('XADD', prefix .. 'changes', 'MAXLEN', KEPT_CHANGES, '*', args.id, record)
return {}
