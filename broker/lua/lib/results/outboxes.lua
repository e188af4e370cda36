-- Results that wait for Python to take them to another queue, or to Celery's backend.
--
-- A destination is a kind of message and a queue, such as "stage embed". The kinds are `stage` (the
-- inputs of a chain's next stage), `result` (back to a chain's origin), `cancel`, `notice` and `celery`.
-- A destination has an outbox for each priority and tenant, so that one tenant at its share of a
-- queue holds up no other.
--
-- An outbox is a list in which each message takes two items: its header, and its outputs' data.
-- Each task of a message has a serial, and these only grow.
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local tenants = require('lib/scheduling/tenants')

local outboxes = {}

local call = redis.call

-- What a task counts as besides its output, so that many small ones are bounded too.
local BYTES_PER_TASK = 256
local MAX_BYTES_PER_TENANT, MAX_BYTES_PER_QUEUE = 64 * 2 ^ 20, 256 * 2 ^ 20
-- A tenant may always have this much, so that others cannot keep it from sending anything.
local ALWAYS_ALLOWED_BYTES = 2 ^ 18
local NEIGHBOUR_MS = 24 * 3600 * 1000

-- Only a worker's bridge delivers Celery's results, so this is not among the destinations that are due.
outboxes.CELERY = 'celery '

function outboxes.key(q, name)
  return q.prefix .. 'outbox:' .. name
end

local function due_key(q, destination)
  return q.prefix .. (destination and 'outboxes:' .. destination or 'outboxes')
end

-- A bridge moves each page that it delivers to an outbox of its own, which has its `claim` in its name.
function outboxes.name_of(destination, level, tenant, claim)
  return string.format('%s %d%s ', destination, level, claim and '/' .. claim or '') .. tenant
end

-- Returns an outbox's destination, kind, priority and tenant.
function outboxes.read_name(name)
  return string.match(name, '^(([^ ]+) [^ ]*) (%d)[^ ]* (.*)$')
end

function outboxes.bytes_of_each(data_bytes, count)
  return math.ceil(data_bytes / count) + BYTES_PER_TASK
end

-- Whether a tenant has so many bytes of one priority in outboxes and at later stages that it must add no more.
function outboxes.is_over_bound(q, tenant, level)
  local bytes = tenants.total(q, tenant, 'bytes:' .. level)
  if bytes <= ALWAYS_ALLOWED_BYTES then
    return false
  end
  local maxmemory = queue.memory(q)
  maxmemory = maxmemory > 0 and maxmemory or math.huge
  return bytes > math.min(MAX_BYTES_PER_TENANT, maxmemory / 4) or q.totals.bytes > math.min(MAX_BYTES_PER_QUEUE, maxmemory / 2)
end

local function count(q, name, header, tasks)
  local _, kind, level, tenant = outboxes.read_name(name)
  queue.count(q, 'outbox', tasks)
  -- A chain's bytes are counted by its origin, from the first handover until it ends.
  if kind == 'notice' or kind == 'celery' then
    tenants.count_bytes(q, tenant, level, tasks * header.bytes)
  end
end

-- Bridges wait to pop this set's one member, so just one of them wakes.
function outboxes.wake_bridge(q)
  call('ZADD', q.prefix .. 'celery:due', '0', '')
  call('PEXPIRE', q.prefix .. 'celery:due', '1000')
end

-- The message has the `name`, `total` count, `options_json` and `route` of an entry; the `first` and
-- `count` of some of its tasks; their results' fields as `json`, and any `outputs`; and any of the
-- encoded columns `ids`, `traceparents` and `envelopes`.
function outboxes.send(q, destination, options, message, claim)
  local name = outboxes.name_of(destination, options.level, options.tenant, claim)
  local outputs = message.outputs or payloads.empty(message.count)
  message.outputs, message.offsets = nil, outputs.offsets
  message.serial, message.delivered = queue.take_tickets(q, message.count), 0
  local other_bytes = #message.json + #(message.ids or '') + #(message.envelopes or '')
  message.bytes = outboxes.bytes_of_each(#outputs.data + other_bytes, message.count)
  call('RPUSH', outboxes.key(q, name), cmsgpack.pack(message), outputs.data)
  count(q, name, message, message.count)
  if call('ZADD', due_key(q, destination), 'NX', queue.integer(q.now), name) == 1 then
    if destination == outboxes.CELERY then
      outboxes.wake_bridge(q)
    else
      queue.signal(q, 'outbox')
      call('ZADD', due_key(q), 'LT', queue.integer(q.now), destination)
    end
  end
end

-- The header of the message at an index, from 0, or nil.
function outboxes.header(q, name, index)
  local header = queue.counted(q, call('LINDEX', outboxes.key(q, name), 2 * index))
  q.entries_read = q.entries_read + 1
  return header and cmsgpack.unpack(header) or nil
end

-- The data of that message's outputs.
function outboxes.data(q, name, index)
  return queue.counted(q, call('LINDEX', outboxes.key(q, name), 2 * index + 1))
end

-- A message as broker/outboxes/messages.py reads it.
function outboxes.reply_for(header, data)
  local route = header.route
  return {
    header.serial, header.delivered, header.name, header.total, header.first, header.options_json,
    cmsgpack.pack({ origin = route.origin, stage = route.stage, of_job = route.of_job, job_ended = route.job_ended }),
    header.json, header.ids or '', header.traceparents or '', header.envelopes or '', header.offsets, data,
  }
end

-- A destination is due when its first outbox is, but not before `earliest`.
local function reschedule(q, destination, earliest)
  local _, due = queue.first_of(due_key(q, destination))
  if due and destination ~= outboxes.CELERY then
    call('ZADD', due_key(q), queue.integer(math.max(due, earliest)), destination)
  elseif not due then
    call('ZREM', due_key(q), destination)
  end
end

-- Lease the outbox that is due next, of one destination or of any. Returns its name, or else nil and
-- the time at which one is due, if any is.
function outboxes.lease(q, destination, lease_ms)
  local due
  if not destination then
    destination, due = queue.first_of(due_key(q))
    if not destination or due > q.now then
      return nil, due
    end
  end
  local name
  name, due = queue.first_of(due_key(q, destination))
  local is_due = name and due <= q.now
  if is_due then
    call('ZADD', due_key(q, destination), queue.integer(q.now + lease_ms), name)
  end
  reschedule(q, destination, q.now)
  return is_due and name or nil, due or destination ~= outboxes.CELERY and q.now or nil
end

-- Remove the tasks up to a serial. `on_removed` is given each header, and the first index and the
-- count of the tasks that have gone from it. Returns the header that is first now, if there is one.
function outboxes.remove_through(q, name, serial, on_removed)
  local key, header = outboxes.key(q, name), outboxes.header(q, name, 0)
  while header and header.serial + header.delivered <= serial do
    local first, delivered = header.delivered, math.min(header.count, serial - header.serial + 1)
    count(q, name, header, first - delivered)
    header.delivered = delivered
    if delivered < header.count then
      call('LSET', key, '0', cmsgpack.pack(header))
    else
      call('LTRIM', key, '2', '-1')
    end
    if on_removed and on_removed(header, first, delivered - first) then
      break
    end
    header = outboxes.header(q, name, 0)
  end
  return header
end

-- Note that a message was refused, so that the next page has no other.
function outboxes.mark_refused(q, name, header)
  if not header.was_refused then
    header.was_refused = true
    call('LSET', outboxes.key(q, name), '0', cmsgpack.pack(header))
  end
end

-- End an outbox's lease. It is due again after `pause_ms`, and all others of its destination after
-- `destination_pause_ms`. An empty one leaves nothing behind.
function outboxes.release(q, name, pause_ms, destination_pause_ms)
  local destination = outboxes.read_name(name)
  if call('EXISTS', outboxes.key(q, name)) == 1 then
    call('ZADD', due_key(q, destination), queue.integer(q.now + pause_ms), name)
  else
    call('ZREM', due_key(q, destination), name)
  end
  reschedule(q, destination, q.now + destination_pause_ms)
end

-- Queues that have lately exchanged results deliver each other's too, since either may have no worker.
function outboxes.meet(q, other)
  if other ~= queue.name(q) and (not q.is_new or next(q.state_changes)) then
    call('ZADD', q.prefix .. 'neighbours', queue.integer(q.now + NEIGHBOUR_MS), other)
  end
end

return outboxes
