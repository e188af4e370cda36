#!lua flags=allow-oom
-- Hand a worker the tasks that are next, as many as it has room for, and publish its counts.
--
-- One call takes only so much. If it is capped, a later call of the same round trip goes on with the
-- room that is left. Such a call has no `demand`, and returns nil if there is nothing to go on with.
-- The first call of the next round trip goes on with the batch and the turn that were being taken.
--
-- The blobs are the worker's counts as JSON, and then the tenant of each of `tenant_sizes`.
-- broker/consumer/pulls.py reads the reply.
local queue = require('lib/queue')
local script = require('lib/script')
local workers = require('lib/workers')

local call = redis.call

local function is_rated(q)
  return q.limits.rate_limit or q.limits.tenant_rates
end

local function report_sizes(q, pull, tenant_sizes, blobs)
  local rates = require('lib/scheduling/rates')
  pull.reserved.own = {}
  for _, sizes in ipairs(tenant_sizes) do
    local tenant = blobs()
    rates.reserve(q, pull.reserved, tenant, sizes.unstarted)
    rates.charge(q, tenant, sizes.started)
  end
end

-- While another worker is idle, this one takes only those shared tasks that can start at once.
local function set_rooms(q, pull, args)
  local demand, idle = args.demand, q.prefix .. 'idle'
  pull.was_idle = call('SISMEMBER', idle, pull.worker) == 1
  pull.idle_elsewhere = call('SCARD', idle) > (pull.was_idle and 1 or 0)
  pull.room, pull.rooms, pull.batch_size = demand.room, demand.pinned_room, demand.batch_size
  pull.rooms[''], pull.may_try = pull.idle_elsewhere and demand.idle_room or demand.room, args.may_try
  local spare = pull.idle_elsewhere and {} or demand.spare
  pull.spare, pull.has_spare = { [0] = spare[1] or 0, spare[2] or 0, spare[3] or 0 }, spare[1] and true
end

-- A worker that falls idle has the others hand back what they have not started.
local function note_idleness(q, pull, demand)
  if pull.took_shared or demand and not demand.idle then
    if pull.was_idle ~= false then
      call('SREM', q.prefix .. 'idle', pull.worker)
    end
  elseif demand and not pull.was_idle then
    call('SADD', q.prefix .. 'idle', pull.worker)
    if q.totals.held > 0 and call('ZCARD', q.prefix .. 'leases') > 1 then
      queue.signal(q, 'idle')
    end
  end
end

local function reply_for(q, taken)
  local accounts, entries = require('lib/scheduling/accounts'), require('lib/entries')
  local entry, range, first, count = taken.entry, taken.range, taken.first, taken.count
  local inputs, resume_states = entries.inputs(q, range, first, count), {}
  for index = 1, entry.options.stream and count or 0 do
    resume_states[index] = require('lib/results/chunks').resume_states(q, entry, first + index - 1)
  end
  local cost, is_measured = accounts.cost(q, entry.options.tenant, entry.options.level)
  return {
    entry.name, first, entries.ticket_of(range, first), entry.options_json, entry.instance or '',
    range.since, entry.deadline or 0, range.attempts or 0, range.suspicion or 0, range.epoch or 0, resume_states,
    entries.encoded_column(q, entry, 'ids', first, count), entries.encoded_column(q, entry, 'traceparents', first, count),
    1e9 * cost, is_measured and 1 or 0, accounts.is_failing(q, entry.options.tenant) and 1 or 0,
    inputs.offsets, inputs.data,
  }
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  local key, demand = workers.key(q, args.worker), args.demand
  local unfinished = call('HGET', key, 'unfinished_pull')
  if not (unfinished or demand) then
    return nil
  end
  local pull = unfinished and cmsgpack.unpack(unfinished) or { batch = { space = 0 } }
  pull.worker, pull.taken = args.worker, {}
  pull.reserved = is_rated(q) and require('lib/scheduling/rates').read_reservations(q, args.worker) or nil
  if demand then
    workers.renew(q, args.worker, args.lease_ms)
    call('HSET', key, 'counts', blobs())
    set_rooms(q, pull, args)
  end
  if demand and pull.reserved then
    report_sizes(q, pull, args.tenant_sizes, blobs)
  end

  local wants_tasks, first_left = pull.room > 0 or pull.has_spare, nil
  if wants_tasks and (not q.stored_limits or q.limits.provisional) then
    pull.stopped = 'limits' -- Redis has lost them, and a heartbeat must bring them back first.
  elseif q.is_paused then
    pull.stopped = 'paused'
  elseif wants_tasks and q.totals.waiting + q.totals.deferred > 0 then
    first_left = require('lib/scheduling/fair_order').take(q, pull, math.max(pull.batch_size, math.floor(args.max_batch_size / 8)))
  end

  if pull.reserved then
    require('lib/scheduling/rates').write_reservations(q, args.worker, pull.reserved)
  end
  if pull.stopped == 'capped' then
    call('HSET', key, 'unfinished_pull', cmsgpack.pack({
      batch = pull.batch, batch_size = pull.batch_size, room = pull.room, rooms = pull.rooms, idle_elsewhere = pull.idle_elsewhere,
      spare = pull.spare, has_spare = pull.has_spare, turn = pull.turn,
    }))
  elseif unfinished then
    call('HDEL', key, 'unfinished_pull')
  end
  note_idleness(q, pull, demand)
  local ranges = {}
  for index, taken in ipairs(pull.taken) do
    ranges[index] = reply_for(q, taken)
  end
  first_left = pull.has_spare and first_left or -1
  return { q.now_us, pull.idle_elsewhere and 1 or 0, pull.stopped or '', pull.reserved and 1 or 0, first_left, ranges }
end)
