-- Rate limits: a token bucket for the queue, and one for each tenant that has a rate.
--
-- A bucket holds one second's worth of tokens, and pays for tasks as they start. Tokens are reserved
-- for the tasks that workers hold and have not started, or workers could save those up for a larger
-- burst. With each pull, a worker reports both what it has started and what it holds.
--
-- The sorted set `buckets` scores each bucket with the time in microseconds at which it will be full. A
-- full bucket has no member. The queue's bucket is named '', and a tenant's is named by a space and the
-- tenant.
local tenants = require('lib/scheduling/tenants')
local workers = require('lib/workers')

local rates = {}

local call = redis.call

rates.WHOLE_QUEUE = ''
-- So that tasks which wait for tokens leave in batches, and do not each cost a round trip.
local MIN_WAIT_MS = 50

function rates.are_set(q)
  return q.limits.rate_limit or q.limits.tenant_rates
end

function rates.of_tenant(tenant)
  return ' ' .. tenant
end

local function rate_of(q, name)
  if name == rates.WHOLE_QUEUE then
    return q.limits.rate_limit
  end
  return q.limits.tenant_rates and (tenants.setting(q, 'rate', string.sub(name, 2)) or tenants.setting(q, 'rate', '*'))
end

-- A bucket's `rate` and the time at which it is `full_at`, or false where no rate is set.
function rates.bucket(q, name)
  q.buckets = q.buckets or {}
  if q.buckets[name] == nil then
    local rate = rate_of(q, name)
    local full_at = rate and tonumber(call('ZSCORE', q.prefix .. 'buckets', name)) or 0
    q.buckets[name] = rate and { rate = rate, full_at = math.max(q.now_us, full_at) } or false
  end
  return q.buckets[name]
end

-- What is reserved in each bucket: as `own` by this worker, and as `others` by all other live ones.
function rates.read_reservations(q, worker)
  local reserved = { own = {}, others = {} }
  for _, found in ipairs(workers.live_with(q, 'reserved')) do
    local sums = found[1] == worker and reserved.own or reserved.others
    for name, size in pairs(cmsgpack.unpack(found[2])) do
      sums[name] = (sums[name] or 0) + size
    end
  end
  return reserved
end

function rates.write_reservations(q, worker, reserved)
  call('HSET', workers.key(q, worker), 'reserved', cmsgpack.pack(reserved.own))
end

function rates.reserve(q, reserved, tenant, size)
  for _, name in ipairs({ rates.WHOLE_QUEUE, rates.of_tenant(tenant) }) do
    if size > 0 and rates.bucket(q, name) then
      reserved.own[name] = (reserved.own[name] or 0) + size
    end
  end
end

-- Pay for a tenant's tasks that have started.
function rates.charge(q, tenant, size)
  for _, name in ipairs({ rates.WHOLE_QUEUE, rates.of_tenant(tenant) }) do
    local bucket = size > 0 and rates.bucket(q, name)
    if bucket then
      bucket.full_at = bucket.full_at + size / bucket.rate * 1e6
      call('ZADD', q.prefix .. 'buckets', bucket.full_at, name)
    end
  end
end

-- How many tasks of this size a bucket has tokens for, and if none, the ms to wait for one.
-- A task of more than a second's worth needs a full bucket, and leaves it in debt.
function rates.allowance(q, reserved, name, size)
  local bucket = rates.bucket(q, name)
  if not bucket then
    return math.huge
  end
  local per_us, needed = bucket.rate / 1e6, math.min(size, bucket.rate)
  local tokens = bucket.rate - (bucket.full_at - q.now_us - 1) * per_us - (reserved.own[name] or 0) - (reserved.others[name] or 0)
  if tokens < needed then
    return 0, math.max(math.ceil((needed - tokens) / per_us / 1000), MIN_WAIT_MS)
  end
  return math.max(1, math.floor(tokens / size))
end

return rates
