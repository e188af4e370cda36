-- Ending a task: its result goes to its record and its reply streams, and then it is removed.
--@include lib/routes

-- Reply names are kept separated by spaces. This one, which no user can choose, is the default.
local DEFAULT_REPLY = '{}'
local MOST_REPLY_BYTES = 65536
local reply_key, keep_open, has_reply, result_of, refusal, publish, end_task, end_as_dead_letter, add_reply
local expired
--@private

local result_ttl = integer(limits.result_ttl_ms)

function reply_key(name)
  return name == DEFAULT_REPLY and prefix .. 'results' or prefix .. 'results:' .. name
end

-- A private stream takes results only while its client keeps it open. So a client that is gone gets
-- no second copy of them, and one that comes back reads their records. Celery's is always open.
local OPEN_MS = 60000
local function is_closable(name)
  return name ~= '{celery}' and string.find(name, '^{.+}')
end

function keep_open(name)
  if is_closable(name) and call('PEXPIRE', reply_key(name), OPEN_MS) == 0 then
    call('XADD', reply_key(name), 'MAXLEN', '0', '*', '', '')
    call('PEXPIRE', reply_key(name), OPEN_MS)
  end
end

function has_reply(replies, name)
  return string.find(' ' .. replies .. ' ', ' ' .. name .. ' ', 1, true) ~= nil
end

-- A result's fields but for id and output, from the flat JSON list that records keep.
function result_of(json)
  return { json = json }
end

-- A result that no worker made. It is tallied, for the next heartbeat to take to the metrics.
function refusal(status, code, message, ...)
  return { json = cjson.encode({ 'status', status, 'code', code, 'error', message, ... }), tally = status }
end

-- A private stream's name starts with a brace, which no user's can. Its results are gathered
-- for as long as their fields are equal, and then written as one entry.
local function flush(stream)
  if stream.packed then
    write_private_replies(stream.key, stream.result.json, stream.packed, stream.closable)
    stream.packed = nil
  end
end

local streams, streams_of = {}, {}
local function write_replies()
  local oldest_kept = integer(math.max(0, now - limits.result_ttl_ms))
  for _, stream in pairs(streams) do
    flush(stream)
    if not stream.closable and type(redis.pcall('XTRIM', stream.key, 'MINID', oldest_kept)) == 'number' then
      call('PEXPIRE', stream.key, result_ttl)
    end
  end
end

local function open_streams(replies)
  local list = {}
  for name in string.gmatch(replies, '[^ ]+') do
    streams[name] = streams[name]
      or { key = reply_key(name), private = string.find(name, '^{.+}'), closable = is_closable(name) }
    list[#list + 1] = streams[name]
  end
  streams_of[replies], writers.replies = list, write_replies
  return list
end

function publish(replies, id, result, output)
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
      write_public_reply(stream.key, id, output, result.fields)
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
  if call('EXISTS', MARKS, EXPIRIES, PARKED, BATCH_KEYS) > 0 then
    for key, command in pairs({ [MARKS] = 'HDEL', [EXPIRIES] = 'ZREM', [BATCH_KEYS] = 'HDEL' }) do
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

local any_streaming, any_route

-- End a task. The record may be given if the caller has read it already. A chain comes here twice:
-- after its first stage all goes but its record, which gets the result of the last.
function end_task(ticket, id, result, output, record)
  if any_streaming == nil then
    any_streaming, any_route = call('EXISTS', STREAMING) == 1, call('EXISTS', routes.ALL) == 1
  end
  record = record or read_record(id)
  local ttl, tenant, was_away = result_ttl, nil, false
  if record and record.ticket == ticket then
    tenant = record.tenant
    ttl = record.result_ttl and integer(math.min(record.result_ttl, limits.result_ttl_ms)) or ttl
    local route = any_route and routes.read(id)
    if route then
      was_away = routes.is_away(route)
      result = routes.follow(id, route, result, output)
    end
    if result then
      publish(record.replies, id, result, output)
    end
    if route and route.home then
      drop_record(id)
    elseif result then
      end_record(id, record, result.json, output, ttl)
    end
  else -- The record was evicted, so nobody is known to be waiting.
    local task = find_task(ticket)
    tenant = task and task.terms[TENANT] or ''
  end
  if any_streaming and result and call('SREM', STREAMING, id) == 1 then
    call('PEXPIRE', chunks_key(id), ttl)
    call('DEL', states_key(id))
  end
  if not was_away then
    ended_count, writers.endings = ended_count + 1, write_endings
    ended[ended_count], ended_tenants[ended_count] = ticket, tenant
  end
end

-- End a task that has used up its attempts, and keep it for `jitney dead`.
function end_as_dead_letter(task, result)
  local record = read_record(task.id)
  forget_place(task)
  write_letter(task, record and record.replies or DEFAULT_REPLY, result.json)
  end_task(task.ticket, task.id, result, nil, record)
end

-- Have the task's result sent to one more reply stream. False if it goes there already, and nil
-- if its reply names have no room for another.
function add_reply(id, record, name)
  if has_reply(record.replies, name) then
    return false
  elseif #record.replies > MOST_REPLY_BYTES then
    return nil
  end
  record.replies = record.replies .. ' ' .. name
  update_record(id, record)
  return true
end

function expired()
  return refusal('expired', 'expired', "the task's ttl ran out before it started")
end
