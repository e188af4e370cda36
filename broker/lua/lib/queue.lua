-- What every script begins with: the queue's keys, clock and limits, and the check of its layout.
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
local INBOX, STREAMING, DEAD = prefix .. 'tasks', prefix .. 'streaming', prefix .. 'dead'
local PACKS, BATCH_KEYS = prefix .. 'packs', prefix .. 'batch_keys'
local GROUP = 'workers'
-- The consumer under which handed-back tasks stay pending. No worker's name has braces.
local NOBODY = '{}'
-- The most that one script moves, so that none blocks Redis for long.
local PAGE, PAGE_BYTES = 100, 2 ^ 20

-- Read by position, since a script may have only 200 names. A field that is not set is false.
local stored = call('HMGET', STATE, 'layout', 'limits', 'ticket', 'packed_rows', 'paused', 'fed_rows')
if stored[1] and tonumber(stored[1]) > LAYOUT then
  return redis.error_reply('LAYOUT ' .. stored[1])
end
local limits, is_paused = cjson.decode(stored[2] or DEFAULT_LIMITS), stored[5]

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
  for _, part in ipairs({ 'replies', 'packs', 'endings', 'ticket', 'lanes', 'unstarted', 'signals' }) do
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

-- Wake the workers, for 'work', 'idle', 'heartbeat', 'deliveries' or 'chores' (upkeep). A lost
-- signal costs only time, since they also look at each heartbeat.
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

-- The set of the tickets that a worker holds, within ranges like 'first last first last'.
-- This is the fence: a script ignores what a worker says of any other ticket.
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

-- Each live worker's holder name, and the counts that it published last, as JSON.
local function live_workers()
  local workers = {}
  for _, holder in ipairs(call('ZRANGE', LEASES, '(' .. integer(now), '+inf', 'BYSCORE')) do
    local counts = call('HGET', prefix .. 'workers', holder)
    workers[#workers + 1] = counts and { holder, counts } or nil
  end
  return workers
end

local function chunks_key(id)
  return prefix .. 'chunks:' .. id
end

local function states_key(id)
  return prefix .. 'states:' .. id
end
