-- How the gateway's uploaded files are stored.
--
-- The hash file:ID has the file's pages under 0, 1 and so on, and `head` once it has them all.
-- The index scores "ID TENANT" with the time at which the file expires. Another hash has the bytes of
-- each file, and under a space and a tenant, the sum over its files. Both expire with the last file.
local queue = require('lib/queue')

local files = {}

local call = redis.call

function files.key(q, id)
  return q.prefix .. 'file:' .. id
end

function files.index_key(q)
  return q.prefix .. 'files'
end

function files.bytes_key(q)
  return q.prefix .. 'files:bytes'
end

function files.count(q, id, tenant, bytes)
  for _, field in ipairs({ id, ' ' .. tenant }) do
    if call('HINCRBY', files.bytes_key(q), field, queue.integer(bytes)) <= 0 then
      call('HDEL', files.bytes_key(q), field)
    end
  end
end

function files.expire_index(q)
  local last = call('ZRANGE', files.index_key(q), '-1', '-1', 'WITHSCORES')[2]
  for _, key in ipairs(last and { files.index_key(q), files.bytes_key(q) } or {}) do
    call('PEXPIREAT', key, queue.integer(last))
  end
end

function files.remove(q, id, tenant)
  files.count(q, id, tenant, -(call('HGET', files.bytes_key(q), id) or 0))
  call('ZREM', files.index_key(q), id .. ' ' .. tenant)
  call('UNLINK', files.key(q, id))
end

return files
