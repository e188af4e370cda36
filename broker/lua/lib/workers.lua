-- The workers of a queue, and the tasks that they hold.
local queue = require('lib/queue')

local workers = {}

local call = redis.call

workers.ALONE, workers.ON_TRIAL = 1, 2

local HOLDING = { held = true, running = true }

function workers.key(q, worker)
  return q.prefix .. 'worker:' .. worker
end

-- A worker's name in Redis is its configured name, a space, and a suffix that is new at each start.
function workers.short_name(worker)
  return (string.match(worker, '^%S+'))
end

function workers.renew(q, worker, lease_ms)
  if call('ZADD', q.prefix .. 'leases', queue.integer(q.now + lease_ms), worker) == 1 then
    call('HSET', workers.key(q, worker), 'leased_at', queue.integer(q.now))
  end
end

-- Whether the worker has not been taken for dead since that time.
function workers.has_lease_since(q, worker, ms)
  return (tonumber(call('HGET', workers.key(q, worker), 'leased_at')) or math.huge) <= ms
end

function workers.is_live(q, worker)
  q.is_live = q.is_live or {}
  if q.is_live[worker] == nil then
    q.is_live[worker] = (tonumber(call('ZSCORE', q.prefix .. 'leases', worker)) or 0) > q.now
  end
  return q.is_live[worker]
end

-- For each live worker that has this field, a list of its name and the field's value.
function workers.live_with(q, field)
  local found = {}
  for _, worker in ipairs(call('ZRANGE', q.prefix .. 'leases', '(' .. queue.integer(q.now), '+inf', 'BYSCORE')) do
    local value = call('HGET', workers.key(q, worker), field)
    found[#found + 1] = value and { worker, value } or nil
  end
  return found
end

-- The fence: a function that tells whether this worker holds a range.
function workers.fence(worker)
  return function(range)
    return range.worker == worker and HOLDING[range.state]
  end
end

-- The status that users see. A running task whose worker is dead shows as waiting, and so does a
-- delayed task whose delay is over.
function workers.status_of(q, range)
  if range.state == 'running' and workers.is_live(q, range.worker) or range.state == 'delayed' and range.since > q.now then
    return range.state
  end
  return range.state == 'forwarded' and 'forwarded' or 'waiting'
end

function workers.held_entries(q, worker)
  local entries = require('lib/entries')
  local key, held = q.prefix .. 'held:' .. worker, {}
  for _, name in ipairs(call('SMEMBERS', key)) do
    held[#held + 1] = entries.load(q, name) or call('SREM', key, name) and nil
  end
  return held
end

function workers.add_suspicion(range)
  range.suspicion = math.min((range.suspicion or 0) + 1, workers.ON_TRIAL)
end

-- Return a held range to its place in its lane, unless a purge has asked for it. This serves every cause:
-- its worker has handed it back, left or died, the task is to be retried, or a pull's reply was lost.
function workers.requeue(q, entry, range)
  range.worker = nil
  if range.purged then
    local results = require('lib/results/results')
    queue.count(q, 'purged', range.count)
    return results.finish(q, entry, range, results.cancelled())
  end
  range.state = 'deferred'
  if entry.instance and not require('lib/instances').takes(q, entry.instance, range.ticket) then
    entry.instance = nil
  end
end

local function forget(q, worker)
  require('lib/instances').set(q, worker, {})
  call('DEL', workers.key(q, worker), q.prefix .. 'receipts:' .. worker)
  call('SREM', q.prefix .. 'idle', worker)
  call('ZREM', q.prefix .. 'leases', worker)
  if q.limits.provisional then
    call('HDEL', q.state, 'limits')
  end
  queue.signal(q, 'heartbeat') -- Another worker's limits may hold now,
  queue.signal(q, 'upkeep') -- and the tasks that were pinned to its instances must be shared.
end

-- Pass each range that the worker holds to `release`, and then forget the worker. Returns how many
-- tasks were released and whether that was all, since one call handles a page at most.
function workers.remove(q, worker, release)
  local entries = require('lib/entries')
  local key, moved, is_held = q.prefix .. 'held:' .. worker, 0, workers.fence(worker)
  local names = call('SMEMBERS', key)
  table.sort(names)
  for index, name in ipairs(names) do
    if index > 1 and queue.page_is_full(q) then
      return moved, false
    end
    local entry = entries.load(q, name)
    for _, range in ipairs(entry and entries.select_all(q, entry, function(one) return one.worker == worker end) or {}) do
      if is_held(range) then
        moved = moved + range.count
        release(q, entry, range)
      end
      range.worker = nil
    end
    call('SREM', key, name)
  end
  forget(q, worker)
  return moved, true
end

return workers
