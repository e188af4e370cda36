-- Ending a task: its result goes to its record and its reply streams, and then it is removed.

-- Reply names are kept separated by spaces. This one, which no user can choose, is the default.
local DEFAULT_REPLY = '{}'
local result_ttl = integer(limits.result_ttl_ms)

local function reply_key(name)
  return name == DEFAULT_REPLY and prefix .. 'results' or prefix .. 'results:' .. name
end

local function has_reply(replies, name)
  return string.find(' ' .. replies .. ' ', ' ' .. name .. ' ', 1, true) ~= nil
end

local streams_of = {}
local function publish(replies, id, fields, output)
  local streams = streams_of[replies]
  if not streams then
    streams = {}
    for name in string.gmatch(replies, '[^ ]+') do
      streams[#streams + 1] = reply_key(name)
    end
    streams_of[replies] = streams
  end
  -- pcall: a reply key that someone filled with another type must not stop the batch.
  for index = 1, #streams do
    if output then
      redis.pcall('XADD', streams[index], '*', 'id', id, 'output', output, unpack(fields))
    else
      redis.pcall('XADD', streams[index], '*', 'id', id, unpack(fields))
    end
  end
end

-- A result's fields, as a flat list and as the JSON that records keep.
local function result_of(fields)
  return { fields = fields, json = cjson.encode(fields) }
end

local ended, ended_tenants = {}, {}
local function settle(ticket, id, result, output)
  local key = record_key(id)
  local record = call('GET', key)
  local tenant = ''
  if record then
    local digest, replies, current
    digest, replies, current, tenant = cmsgpack.unpack(record)
    if current == ticket then
      publish(replies, id, result.fields, output)
      call('SET', key, cmsgpack.pack(digest, replies, false, result.json, output), 'PX', result_ttl)
    end
  end
  ended[#ended + 1] = ticket
  ended_tenants[#ended] = tenant
end

-- Settle a task that has used up its attempts, and keep it for `jitney dead`.
local function bury(task, result)
  local key, record = prefix .. 'dead', call('GET', record_key(task.id))
  local replies = record and select(2, cmsgpack.unpack(record)) or DEFAULT_REPLY
  call('XADD', key, 'MINID', integer(math.max(0, now - limits.dead_ttl_ms)), '*', 'id', task.id,
    'terms', cjson.encode(task.terms), 'input', task.input, 'replies', replies, 'result', result.json)
  call('PEXPIRE', key, integer(limits.dead_ttl_ms))
  settle(task.ticket, task.id, result)
end

local function expired()
  return result_of({ 'status', 'expired', 'code', 'expired', 'error', "the task's ttl ran out before it started" })
end

on_commit(function()
  for _, streams in pairs(streams_of) do
    for _, key in ipairs(streams) do
      if type(redis.pcall('XTRIM', key, 'MINID', integer(math.max(0, now - limits.result_ttl_ms)))) == 'number' then
        call('PEXPIRE', key, result_ttl)
      end
    end
  end
  if #ended == 0 then
    return
  end
  for index, running in ipairs(call('SMISMEMBER', RUNNING, unpack(ended))) do
    if running == 0 then
      count_unstarted(ended_tenants[index], -1)
    end
  end
  for key, command in pairs({ [RUNNING] = 'SREM', [MARKS] = 'HDEL', [EXPIRIES] = 'ZREM' }) do
    if call('EXISTS', key) == 1 then
      bulk(command, key, ended)
    end
  end
  if call('XLEN', PARKED) > 0 then
    bulk('XDEL', PARKED, ended)
  end
  bulk('XACK', LINE, ended, GROUP)
  bulk('XDEL', LINE, ended)
end)
