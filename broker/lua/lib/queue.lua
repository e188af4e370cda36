-- The open queue, `q`, which every other module takes as its first argument. It has the queue's
-- prefix, clock, limits and totals, and gathers what the script will write when it ends.
local constants = require('constants')

local queue = {}

local call = redis.call

-- A script's page is full, and the script stops, once it has copied this many bytes or loaded this many entries.
local PAGE_BYTES, PAGE_ENTRIES = 2 ^ 20, 256

-- The first seven totals count the tasks in each state of a range. The next are:
--   unfed                     the rows of jobs that have yet to be admitted;
--   outbox                    the results in outboxes;
--   limited, sending, bytes   the sums of the tenants' totals in lib/scheduling/tenants.lua;
--   cache_bytes               the size of the cache, as lib/results/cache_store.lua counts it.
-- The rest only grow:
--   ended                     all tasks that have ended;
--   cached                    those that the cache has answered;
--   dropped                   those that were cancelled or expired in Redis;
--   purged                    those that workers have handed back to a purge;
--   device_us                 the device time spent.
local TOTALS = {
  'waiting', 'deferred', 'held', 'running', 'delayed', 'sharing', 'forwarded', 'unfed', 'outbox',
  'limited', 'sending', 'bytes', 'cache_bytes', 'ended', 'cached', 'dropped', 'purged', 'device_us',
}

-- tostring keeps only 14 digits.
function queue.integer(number)
  return string.format('%d', number)
end

-- Run a command over a list that may be empty, or too long for one unpack.
function queue.bulk(command, key, list)
  for first = 1, #list, 2000 do
    call(command, key, unpack(list, first, math.min(first + 1999, #list)))
  end
end

-- Returns the queue, or nil and an error if it has another layout or is being migrated.
function queue.open(state_key, is_migration)
  local stored = call(
    'HMGET', state_key, 'layout', 'migrating', 'limits', 'paused', 'ticket', 'scopes', 'cost',
    'clock:0', 'clock:1', 'clock:2', unpack(TOTALS)
  )
  local layout = stored[2] or stored[1]
  if layout and layout ~= constants.LAYOUT and not is_migration then
    return nil, 'LAYOUT ' .. layout
  end
  local totals, time = {}, call('TIME')
  for index = 1, #TOTALS do
    totals[TOTALS[index]] = tonumber(stored[10 + index]) or 0
  end
  local now_us = time[1] * 1e6 + time[2]
  return {
    state = state_key, prefix = string.sub(state_key, 1, -#'state' - 1),
    now_us = now_us, now = math.floor(now_us / 1000),
    is_new = not stored[1], is_paused = stored[4] and true,
    stored_limits = stored[3], limits = cjson.decode(stored[3] or constants.DEFAULT_LIMITS),
    last_ticket = math.max(tonumber(stored[5]) or 0, now_us),
    scopes = stored[6] and cmsgpack.unpack(stored[6]) or {}, -- The scopes that have lanes, except ''.
    cost = tonumber(stored[7]), -- The cost of a unit of size, for a tenant whose own cost is not known yet.
    stored_clocks = { stored[8], stored[9], stored[10] },
    totals = totals, -- As they were when the script began.
    bytes_read = 0, entries_read = 0,
    total_changes = {}, state_changes = {}, signals = {},
    entries = {}, changed_entries = {}, options = {}, inputs = {}, tenants = {}, jobs = {},
  }
end

function queue.name(q)
  return (string.match(q.prefix, '{(.*)}'))
end

-- Count a string that the script has read, since reading copies it.
function queue.counted(q, text)
  q.bytes_read = q.bytes_read + #(text or '')
  return text
end

function queue.page_is_full(q)
  return q.bytes_read >= PAGE_BYTES or q.entries_read >= PAGE_ENTRIES
end

-- Change one of the TOTALS when the script ends. It must be listed there, and `q.totals` does not show it yet.
function queue.count(q, total, change)
  q.total_changes[total] = (q.total_changes[total] or 0) + change
end

-- Set a field of the state when the script ends.
function queue.set(q, field, value)
  q.state_changes[field] = value
end

-- A queue exists once it has been stamped with its layout. Any change to its state does that too.
function queue.stamp(q)
  if q.is_new then
    queue.set(q, 'layout', constants.LAYOUT)
  end
end

-- Count tasks that leave the queue. `own_status` is their status if Redis has ended them, and no worker.
function queue.count_ended(q, count, own_status)
  queue.count(q, 'ended', count)
  if own_status == 'cancelled' or own_status == 'expired' then
    queue.count(q, 'dropped', count)
  end
end

-- Count results that no worker has made, for the next heartbeat to take to the metrics.
function queue.tally(q, count, status)
  queue.stamp(q)
  call('HINCRBY', q.state, 'tally:' .. status, count)
end

function queue.has_live_worker(q)
  return call('ZCOUNT', q.prefix .. 'leases', '(' .. queue.integer(q.now), '+inf') > 0
end

function queue.is_served(q)
  return not q.is_paused and queue.has_live_worker(q)
end

-- Returns the first of `count` new tickets. They count microseconds, so that none is given twice
-- even if Redis loses its data.
function queue.take_tickets(q, count)
  q.last_ticket = q.last_ticket + count
  queue.set(q, 'ticket', queue.integer(q.last_ticket))
  return q.last_ticket - count + 1
end

-- Wake the workers, for 'work', 'idle', 'heartbeat', 'outbox' or 'upkeep'. A lost signal costs only
-- time, since they also look at each heartbeat.
function queue.signal(q, kind)
  q.signals[kind] = true
end

-- The first member of a sorted set and its score, or nothing.
function queue.first_of(key)
  local first = call('ZRANGE', key, '0', '0', 'WITHSCORES')
  return first[1], tonumber(first[2])
end

-- Put members in a set that upkeep works through by time. They all fall due at once.
function queue.schedule(q, key, members, due)
  local _, earliest = queue.first_of(key)
  if not earliest or due < earliest then
    queue.signal(q, 'upkeep')
  end
  local scored, score = {}, queue.integer(due)
  for index = 1, #members do
    scored[2 * index - 1], scored[2 * index] = score, members[index]
  end
  queue.bulk('ZADD', key, scored)
end

-- The first members of such a set that have fallen due.
function queue.due_in(q, key, count)
  return call('ZRANGE', key, '-inf', queue.integer(q.now), 'BYSCORE', 'LIMIT', '0', count)
end

-- Redis's maxmemory and the memory that counts against it. Both are 0 if it has none, or will not tell.
function queue.memory(q)
  if not q.maxmemory then
    local info = redis.pcall('INFO', 'memory')
    local function field(name)
      return type(info) == 'string' and tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0
    end
    q.maxmemory = field('maxmemory')
    q.used_memory = q.maxmemory > 0 and field('used_memory') - field('mem_not_counted_for_evict') or 0
  end
  return q.maxmemory, q.used_memory
end

function queue.commit(q)
  for total, change in pairs(q.total_changes) do
    if change ~= 0 then
      q.totals[total] = math.max(0, q.totals[total] + change)
      queue.set(q, total, queue.integer(q.totals[total]))
    end
  end
  if next(q.state_changes) then
    queue.stamp(q)
    local fields = {}
    for field, value in pairs(q.state_changes) do
      fields[#fields + 1] = field
      fields[#fields + 1] = value
    end
    call('HSET', q.state, unpack(fields))
  end
  for kind in pairs(q.signals) do
    call('XADD', q.prefix .. 'signals', 'MAXLEN', '32', '*', 'kind', kind)
  end
end

return queue
