#!lua flags=allow-oom
-- Renew a worker's lease, and make Redis and the worker agree on which tasks it holds.
--
-- The blobs are the worker's limits, and its tenants' settings as a flat JSON list. The queue takes
-- them from the newest live worker that `is_ready`. Until some worker has been ready, it uses those of
-- a loading worker. These are provisional, and are dropped when a worker leaves.
--
-- `believed` says which tasks the worker thinks it holds. For each entry it has a string with a letter
-- for each task: h if the task is held, and a dash if not. Trailing dashes are left out. If a pull's
-- reply was lost, the worker holds tasks without knowing it, and those go back to the front of the
-- queue.
--
-- The reply has:
--   1. for each entry, such letters for what the worker does hold, with p for a task that a purge has
--      asked for;
--   2. the worker's pending order from `jitney scale`, or nil;
--   3. by status, how many tasks Redis has ended by itself. Each is reported to only one worker;
--   4. for each priority, the ms since any worker pulled one of its tasks.
local entries = require('lib/entries')
local flow = require('lib/scheduling/flow')
local instances = require('lib/instances')
local queue = require('lib/queue')
local receipts = require('lib/receipts')
local script = require('lib/script')
local workers = require('lib/workers')

local call = redis.call

local TALLIED = { 'tally:cancelled', 'tally:expired', 'tally:rejected', 'tally:error', 'tally:cached' }

-- If no worker could reach Redis for a while, the live ones get time to renew their leases.
local function note_beat(q, lease_ms)
  if q.now - (tonumber(call('HGET', q.state, 'beat_at')) or 0) > 0.6 * lease_ms then
    queue.set(q, 'calm_at', queue.integer(q.now + lease_ms / 2))
  end
  queue.set(q, 'beat_at', queue.integer(q.now))
end

-- A worker's name ends in the time at which it started, in hexadecimal.
local function is_newest_ready(q, worker)
  local started = string.match(worker, ' (.*)')
  for _, other in ipairs(workers.live_with(q, 'counts')) do
    local counts = string.match(other[1], ' (.*)') > started and cjson.decode(other[2])
    if counts and (counts.instances[1] or counts.on_demand) then
      return false
    end
  end
  return true
end

local function set_limits(q, json, tenant_settings)
  queue.set(q, 'limits', json)
  call('DEL', q.prefix .. 'tenant_settings')
  queue.bulk('HSET', q.prefix .. 'tenant_settings', cjson.decode(tenant_settings))
  -- The waits for tokens were reckoned at the old rates, which may have been far lower. Jobs may wait
  -- for a budget that has been raised.
  local new = cjson.decode(json)
  local old = q.limits
  if new.rate_limit ~= old.rate_limit or new.tenant_settings_crc ~= old.tenant_settings_crc or new.budget_period ~= old.budget_period then
    call('UNLINK', q.prefix .. 'buckets')
    call('ZUNIONSTORE', q.prefix .. 'throttled', '1', q.prefix .. 'throttled', 'WEIGHTS', '0')
  end
end

-- Returns the letters for what the worker holds of the entry after this.
local function reconcile(q, worker, entry, believed)
  local is_held = workers.fence(worker)
  local function names_worker(range)
    return range.worker == worker
  end
  for first, after in string.gmatch(believed .. string.rep('-', entry.count - #believed), '()%-+()') do
    for _, range in ipairs(entries.select(q, entry, first - 1, after - first, names_worker)) do
      if is_held(range) then
        workers.requeue(q, entry, range)
      end
      range.worker = nil -- A canceller waits for this.
    end
  end
  local letters = {}
  for index, range in ipairs(entry.ranges) do
    letters[index] = string.rep(not is_held(range) and '-' or range.purged and 'p' or 'h', range.count)
  end
  return table.concat(letters)
end

local function take_tally(q, args)
  local known = receipts.read(q, args.worker, args.receipt)
  if known then
    return known
  end
  local counts, tally = call('HMGET', q.state, unpack(TALLIED)), {}
  for index, field in ipairs(TALLIED) do
    tally[#tally + 1] = counts[index] and { string.match(field, ':(.*)'), tonumber(counts[index]) } or nil
  end
  if tally[1] then
    call('HDEL', q.state, unpack(TALLIED))
    receipts.write(q, args.worker, args.receipt, tally)
  end
  return tally
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  local worker, limits, tenant_settings = args.worker, blobs(), blobs()
  note_beat(q, args.lease_ms)
  workers.renew(q, worker, args.lease_ms)
  local may_replace = args.is_ready and q.stored_limits ~= limits and (q.limits.provisional or is_newest_ready(q, worker))
  if not q.stored_limits or may_replace then
    set_limits(q, limits, tenant_settings)
  end
  instances.set(q, worker, args.instances)
  flow.sample(q)

  local held = {}
  for _, entry in ipairs(workers.held_entries(q, worker)) do
    held[#held + 1] = { entry.name, reconcile(q, worker, entry, args.believed[entry.name] or '') }
  end
  local ages = call('HMGET', q.state, 'pulled_at:0', 'pulled_at:1', 'pulled_at:2')
  for index = 1, 3 do
    ages[index] = q.now - (tonumber(ages[index]) or 0)
  end
  return { held, call('HGET', workers.key(q, worker), 'order'), take_tally(q, args), ages }
end)
