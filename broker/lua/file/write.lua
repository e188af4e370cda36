#!lua
-- Add the next page to a file, or its head. Over maxmemory, Redis refuses this script.
--
-- Returns nothing, or a code and a message.
local files = require('lib/jobs/files')
local queue = require('lib/queue')
local script = require('lib/script')

local call = redis.call

-- What Redis spends on a field besides its value, at most.
local FIELD_BYTES = 1000

return script.run(KEYS, ARGV, function(q, args, blobs)
  local id, tenant, key, data = args.id, args.tenant, files.key(q, args.id), blobs()
  local bytes = #data + FIELD_BYTES
  for _, member in ipairs(queue.due_in(q, files.index_key(q), '100')) do
    files.remove(q, string.match(member, '^([^ ]+) (.*)$'))
  end
  if call('HEXISTS', key, args.field) == 1 then
    return {}
  elseif call('HLEN', key) ~= args.pages then
    return { 'file_gone', 'Redis has lost the start of the file; upload it again' }
  elseif tenant ~= '' and (call('HGET', files.bytes_key(q), ' ' .. tenant) or 0) + bytes > args.max_bytes then
    local limit = queue.integer(args.max_bytes)
    return { 'storage_full', "the tenant's files are over max_tenant_file_bytes, " .. limit .. '; delete some of them' }
  end

  local expires = queue.integer(q.now + args.ttl_ms)
  call('HSET', key, args.field, data)
  call('PEXPIREAT', key, expires)
  call('ZADD', files.index_key(q), expires, id .. ' ' .. tenant)
  files.count(q, id, tenant, bytes)
  files.expire_index(q)
  return {}
end)
