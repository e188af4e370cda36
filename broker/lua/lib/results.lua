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

-- A result's fields but for id and output, from the flat JSON list that records keep.
local function result_of(json)
  return { json = json }
end

-- A result that no worker made. It is tallied, for the next heartbeat to take to the metrics.
local function refusal(status, code, message, ...)
  return { json = cjson.encode({ 'status', status, 'code', code, 'error', message, ... }), tally = status }
end

-- The Python client's reply names start with a brace, which no user's can. Its streams are
-- private, so one entry carries all neighbours with equal fields: those, '', then ids and outputs.
-- Every write is a pcall: a reply key of another type must not stop the batch.
local function flush(stream)
  if stream.packed then
    redis.pcall('XADD', stream.key, '*', stream.result.json, '', unpack(stream.packed))
    stream.packed = nil
  end
end

local streams, streams_of = {}, {}
local function write_replies()
  local oldest_kept = integer(math.max(0, now - limits.result_ttl_ms))
  for _, stream in pairs(streams) do
    flush(stream)
    if type(redis.pcall('XTRIM', stream.key, 'MINID', oldest_kept)) == 'number' then
      call('PEXPIRE', stream.key, result_ttl)
    end
  end
end

local function open_streams(replies)
  local list = {}
  for name in string.gmatch(replies, '[^ ]+') do
    streams[name] = streams[name] or { key = reply_key(name), private = string.find(name, '^{.+}') }
    list[#list + 1] = streams[name]
  end
  streams_of[replies], writers.replies = list, write_replies
  return list
end

local function publish(replies, id, result, output)
  if result.tally then
    call('HINCRBY', prefix .. 'tally', result.tally, 1)
  end
  local list = streams_of[replies] or open_streams(replies)
  for index = 1, #list do
    local stream = list[index]
    if stream.private then
      if stream.result ~= result then
        flush(stream)
      end
      if not stream.packed then
        stream.packed, stream.count, stream.result = {}, 0, result
      end
      local packed, count = stream.packed, stream.count + 2
      packed[count - 1], packed[count], stream.count = id, output or '', count
    else
      result.fields = result.fields or cjson.decode(result.json)
      if output then
        redis.pcall('XADD', stream.key, '*', 'id', id, 'output', output, unpack(result.fields))
      else
        redis.pcall('XADD', stream.key, '*', 'id', id, unpack(result.fields))
      end
    end
  end
end

-- Cutting runs off the head of the stream costs a fraction of finding each entry in it.
local function remove_from_line(tickets)
  for _, run in ipairs(#tickets >= 16 and runs_of(tickets) or {}) do
    if call('XRANGE', LINE, '-', integer(run.first - 1), 'COUNT', '1')[1] then
      break
    end
    call('XTRIM', LINE, 'MINID', integer(run.first + run.count))
    tickets = { select(run.count + 1, unpack(tickets)) }
  end
  bulk('XDEL', LINE, tickets)
end

local ended, ended_tenants, ended_count = {}, {}, 0
local function write_endings()
  call('HINCRBY', STATE, 'ended', integer(ended_count))
  local running = call('EXISTS', RUNNING) == 1 and call('SMISMEMBER', RUNNING, unpack(ended))
  for index = 1, ended_count do
    if not running or running[index] == 0 then
      count_unstarted(ended_tenants[index], -1)
    end
  end
  if running then
    bulk('SREM', RUNNING, ended)
  end
  if call('EXISTS', MARKS, EXPIRIES, PARKED) > 0 then
    for key, command in pairs({ [MARKS] = 'HDEL', [EXPIRIES] = 'ZREM' }) do
      if call('EXISTS', key) == 1 then
        bulk(command, key, ended)
      end
    end
    if call('XLEN', PARKED) > 0 then
      bulk('XDEL', PARKED, ended)
    end
  end
  bulk('XACK', LINE, ended, GROUP)
  remove_from_line(ended)
end

-- What msgpack puts before a string. cmsgpack.pack costs several times as much as joining parts.
local headers = {}
local function header_of(text)
  headers[#text] = headers[#text] or #text < 32 and string.char(160 + #text) or struct.pack('>BI4', 219, #text)
  return headers[#text]
end

-- The record and its key may be given if the caller has read it already.
local any_streaming
local function settle(ticket, id, result, output, record, key)
  if ended_count == 0 then
    any_streaming, writers.endings = call('EXISTS', STREAMING) == 1, write_endings
  end
  key = key or record_key(id)
  local digest, replies, current, tenant = cmsgpack.unpack(record or call('GET', key) or '')
  if current == ticket then
    publish(replies, id, result, output)
    if result.replies ~= replies then
      result.replies, result.packed = replies, cmsgpack.pack(replies, false, result.json)
    end
    call('SET', key, header_of(digest) .. digest .. result.packed .. (output and header_of(output) or '')
      .. (output or ''), 'PX', result_ttl)
  else -- The record was evicted, so nobody is known to be waiting.
    local task = read_task(LINE, ticket) or read_task(PARKED, ticket)
    tenant = task and task.terms[TENANT] or ''
  end
  if any_streaming and call('SREM', STREAMING, id) == 1 then
    call('PEXPIRE', chunks_key(id), result_ttl)
    call('DEL', states_key(id))
  end
  ended_count = ended_count + 1
  ended[ended_count], ended_tenants[ended_count] = ticket, tenant
end

-- Settle a task that has used up its attempts, and keep it for `jitney dead`.
local function bury(task, result)
  local key, record = prefix .. 'dead', call('GET', record_key(task.id))
  local replies = record and select(2, cmsgpack.unpack(record)) or DEFAULT_REPLY
  call('XADD', key, 'MINID', integer(math.max(0, now - limits.dead_ttl_ms)), '*',
    'task', body_of(cjson.encode(task.terms), task.id, task.input), 'replies', replies, 'result', result.json)
  call('PEXPIRE', key, integer(limits.dead_ttl_ms))
  settle(task.ticket, task.id, result)
end

local function expired()
  return refusal('expired', 'expired', "the task's ttl ran out before it started")
end
