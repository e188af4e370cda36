-- Opens every script: the queue's keys, clock and limits, and the check of the layout's version.
--
-- KEYS[1] is the state hash; every other key shares its prefix, and so its Cluster slot.
-- KEYS[2] never exists. A Cluster refuses a script up front if a declared key is missing while
-- the slot moves, so no script can fail halfway on a key that has already left.
--
-- Lua has no rollback. Scripts validate first, gather their writes, and commit() them in bulk.
-- docs/architecture.md describes the keys.

local call = redis.call
local prefix = string.sub(KEYS[1], 1, -#'state' - 1)
local STATE, LINE, PARKED = KEYS[1], prefix .. 'line', prefix .. 'parked'
local RUNNING, MARKS, UNSTARTED = prefix .. 'running', prefix .. 'marks', prefix .. 'unstarted'
local DELAYED, EXPIRIES = prefix .. 'delayed', prefix .. 'expiries'
local LEASES, INSTANCES, AIMED = prefix .. 'leases', prefix .. 'instances', prefix .. 'aimed'
local STREAMING = prefix .. 'streaming'
local GROUP = 'workers'
-- The consumer under which handed-back tasks stay pending. No worker's name has braces.
local NOBODY = '{}'
-- The most that one script moves, so that none blocks Redis for long.
local PAGE, PAGE_BYTES = 100, 8 * 2 ^ 20
-- The fields of a task's terms, a JSON list that the tasks of one submit share.
local SINCE, CODEC, PRIORITY, TENANT, SIZE, BATCH_KEY, INSTANCE, EXPIRES, STREAM = 1, 2, 3, 4, 5, 6, 7, 8, 9

local stored = call('HMGET', STATE, 'layout', 'limits', 'ticket')
if stored[1] and tonumber(stored[1]) > LAYOUT then
  return redis.error_reply('LAYOUT ' .. stored[1])
end
local limits = cjson.decode(stored[2] or DEFAULT_LIMITS)

local time = call('TIME')
local now_us = time[1] * 1e6 + time[2]
local now = math.floor(now_us / 1000)

-- tostring keeps only 14 digits.
local function integer(number)
  return string.format('%d', number)
end

-- Run a command over a list that may be empty, or too long for one unpack.
local function bulk(command, key, list, group)
  for first = 1, #list, 2000 do
    local last = math.min(first + 1999, #list)
    if group then
      call(command, key, group, unpack(list, first, last))
    else
      call(command, key, unpack(list, first, last))
    end
  end
end

-- Whatever gathers a write names its writer here. An earlier one may give work to a later one.
local writers = {}
local function commit()
  for _, part in ipairs({ 'replies', 'endings', 'ticket', 'lanes', 'unstarted', 'signals' }) do
    if writers[part] then
      writers[part]()
    end
  end
end

local signals = {}
local function write_signals()
  for kind in pairs(signals) do
    call('XADD', prefix .. 'signals', 'MAXLEN', '32', '*', 'kind', kind)
  end
end

-- Wake the workers. A lost signal costs only time, since they also look at each heartbeat.
local function signal(kind)
  signals[kind], writers.signals = true, write_signals
end

local unstarted = {}
local function write_unstarted()
  local tenants, counts, none = {}, {}, {}
  for tenant, change in pairs(unstarted) do
    tenants[#tenants + 1] = change ~= 0 and tenant or nil
  end
  local before = tenants[1] and call('HMGET', UNSTARTED, unpack(tenants))
  for index = 1, #tenants do
    local tenant = tenants[index]
    local count = (before[index] or 0) + unstarted[tenant]
    if count > 0 then
      counts[#counts + 1] = tenant
      counts[#counts + 1] = integer(count)
    else
      none[#none + 1] = tenant
    end
  end
  bulk('HSET', UNSTARTED, counts)
  bulk('HDEL', UNSTARTED, none)
end

-- Each tenant's count of admitted tasks that have not started.
local function count_unstarted(tenant, change)
  unstarted[tenant], writers.unstarted = (unstarted[tenant] or 0) + change, write_unstarted
end

-- The first script that writes to a queue stamps its layout and makes its consumer group.
local function create_queue()
  if not stored[1] then
    redis.pcall('XGROUP', 'CREATE', LINE, GROUP, 0, 'MKSTREAM')
    call('HSET', STATE, 'layout', LAYOUT)
  end
end

-- An entry id is its ticket followed by "-0".
local function ticket_of(entry_id)
  return string.sub(entry_id, 1, -3)
end

-- The tickets as runs of neighbours, each with its first and a count, or nil if they are scattered.
local function runs_of(tickets)
  local runs, run, following = {}, nil, nil
  for index = 1, #tickets do
    local ticket = tickets[index] + 0
    if ticket == following then
      run.count = run.count + 1
    elseif #runs > #tickets / 8 then
      return nil
    else
      run = { first = ticket, count = 1 }
      runs[#runs + 1] = run
    end
    following = ticket + 1
  end
  return runs
end

-- A task's entry has one field, since each further one costs time in every command that meets it:
-- its terms, a newline, the length of its id in two bytes, its id, and its input.
local function body_of(encoded_terms, id, input)
  return encoded_terms .. '\n' .. string.char((#id - #id % 256) / 256, #id % 256) .. id .. input
end

local function task_of(entry)
  local body = entry[2][2]
  local newline = string.find(body, '\n', 1, true)
  local high, low = string.byte(body, newline + 1, newline + 2)
  local id_end = newline + 2 + 256 * high + low
  return {
    ticket = ticket_of(entry[1]), terms = cjson.decode(string.sub(body, 1, newline - 1)),
    id = string.sub(body, newline + 3, id_end), input = string.sub(body, id_end + 1),
  }
end

local function read_task(stream, ticket)
  local entry = call('XRANGE', stream, ticket, ticket)[1]
  return entry and task_of(entry)
end

-- The set of the tickets that a worker holds, within ranges like 'first last first last'.
-- This is the fence.
local function held_by(holder, ranges)
  local held = {}
  for first, last in string.gmatch(ranges or '- +', '(%S+) (%S+)') do
    local pending = call('XPENDING', LINE, GROUP, first, last, '1000000000', holder)
    for index = 1, #pending do
      held[string.sub(pending[index][1], 1, -3)] = true
    end
  end
  return held
end

-- A task's marks: the attempts it has spent, and how suspect it is of killing processes.
local ALONE, ON_TRIAL = 1, 2
local function read_marks(ticket)
  local attempts, suspicion = string.match(call('HGET', MARKS, ticket) or '0 0', '(%d+) (%d+)')
  return tonumber(attempts), tonumber(suspicion)
end

local function write_marks(ticket, attempts, suspicion)
  call('HSET', MARKS, ticket, attempts .. ' ' .. suspicion)
end

-- A task's record is msgpack values in a row: its input's digest and its reply names, then
-- either its ticket and tenant, or false, its result's fields as JSON and any output.
local RECORD = prefix .. 'task:'
local function record_key(id)
  return RECORD .. id
end

local function chunks_key(id)
  return prefix .. 'chunks:' .. id
end

local function states_key(id)
  return prefix .. 'states:' .. id
end
