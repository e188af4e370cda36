-- How much tenants have waiting, at a cost that depends on neither their number nor their tasks'.
--
-- A backlog here is a sample of one tenant's lanes of one priority. broker/estimates.py describes its fields.
local accounts = require('lib/scheduling/accounts')
local lanes = require('lib/scheduling/lanes')
local rates = require('lib/scheduling/rates')
local tenants = require('lib/scheduling/tenants')

local samples = {}

local call = redis.call

local MAX_TENANTS, MAX_MEMBERS = 24, 32

-- The rank of the one of `read` items that is evenly spaced among `count`.
local function spaced(index, read, count)
  return math.floor((index - 0.5) * count / read)
end

-- A bucket's rate, and the seconds' worth of tokens in it, or nil where no rate is set.
function samples.tokens(q, name)
  local bucket = rates.are_set(q) and rates.bucket(q, name)
  return bucket and { rate = bucket.rate, saved_s = 1 - (bucket.full_at - q.now_us) / 1e6 } or nil
end

-- With `before`, only the members that come before that one. Also returns the first scope that has any.
function samples.backlog(q, scopes, level, tenant, before, max_members)
  local backlog = { level = level, size = 0, tasks = 0, weight = tenants.weight(q, tenant), cost = (accounts.cost(q, tenant, level)) }
  local clock, tag, first_scope = lanes.clock(q, level), nil, nil
  for _, scope in ipairs(scopes) do
    local key = lanes.key(q, scope, level, tenant)
    local count = call('ZLEXCOUNT', key, '-', before and '(' .. before or '+')
    local read = math.min(count, max_members or MAX_MEMBERS)
    for index = 1, read do
      local rank = spaced(index, read, count)
      local entry, range = lanes.range_of(q, call('ZRANGE', key, rank, rank)[1])
      local tasks = (range and range.count or 0) * count / read
      backlog.tasks, backlog.size = backlog.tasks + tasks, backlog.size + tasks * (entry and entry.options.size or 0)
    end
    if count > 0 or before then
      tag, first_scope = tag or tonumber(call('ZSCORE', lanes.turns_key(q, scope, level), tenant)), first_scope or scope
    end
  end
  backlog.turn = (tag or math.max(accounts.due(q, tenant, level), clock)) - clock
  backlog.tokens = samples.tokens(q, rates.of_tenant(tenant))
  return backlog, first_scope
end

-- The backlogs of all but one tenant at one priority. Of many tenants, each that is read stands for
-- several. Those whose next turn comes by the virtual time `by` are counted exactly.
function samples.rivals(q, scopes, own_level, own_tenant, by)
  local rivals = {}
  local function sample(key, first, count, read_name)
    local read, found, largest = math.min(count, MAX_TENANTS), {}, nil
    for index = 1, read do
      local rank = first + spaced(index, read, count)
      local scope, level, tenant = read_name(call('ZRANGE', key, rank, rank)[1])
      if scope and (level ~= own_level or tenant ~= own_tenant) then
        local backlog, first_scope = samples.backlog(q, scopes, level, tenant, nil, math.ceil(MAX_TENANTS / read))
        if scope == first_scope and backlog.tasks > 0 then -- A tenant with several lanes counts once.
          backlog.is_own, found[#found + 1] = tenant == own_tenant, backlog
          largest = largest and largest.tasks >= backlog.tasks and largest or backlog
        end
      end
    end
    -- The largest stands only for itself, or one flood among many tenants would count as many.
    for _, backlog in ipairs(found) do
      backlog.tenants, rivals[#rivals + 1] = backlog == largest and 1 or (count - 1) / (read - 1), backlog
    end
  end

  for level = 0, 2 do
    for _, scope in ipairs(scopes) do
      local key = lanes.turns_key(q, scope, level)
      local sooner = level == own_level and call('ZCOUNT', key, '-inf', lanes.clock(q, level) + by) or 0
      local function read_name(tenant)
        return scope, level, tenant
      end
      sample(key, 0, sooner, read_name)
      sample(key, sooner, call('ZCARD', key) - sooner, read_name)
    end
  end
  local throttled = q.prefix .. 'throttled'
  sample(throttled, 0, call('ZCARD', throttled), function(member)
    local scope, level, tenant = lanes.read_throttled(member)
    if scope and not call('ZSCORE', lanes.turns_key(q, scope, level), tenant) then
      return scope, level, tenant
    end
  end)
  return rivals
end

return samples
