-- What each tenant has used of the queue, by day in UTC. broker/admin/usage.py reads it.
--
-- The hash usage:DAY, where DAY counts from 1970, has a record for each tenant under a space and its
-- name. A record is a list of the COUNTS below, after which lib/usage/budgets.lua may keep a sum. Once a day
-- has MAX_TENANTS records, further tenants share the record OTHERS, unless they have a budget.
local queue = require('lib/queue')

local usage = {}

local call = redis.call

local TASKS, FAILED, CACHED, DEVICE_US, PROMPT_TOKENS, OUTPUT_TOKENS, COUNTS = 1, 2, 3, 4, 5, 6, 6
local DAY_MS, MAX_TENANTS, OTHERS = 86400000, 10000, '*'

usage.DAY_MS = DAY_MS

local function zeros()
  return { 0, 0, 0, 0, 0, 0 }
end

local function key_of(q, day)
  return q.prefix .. 'usage:' .. day
end

function usage.today(q)
  return math.floor(q.now / DAY_MS)
end

-- What this script adds to a tenant's record when it ends.
local function additions(q, tenant)
  q.usage = q.usage or {}
  q.usage[tenant] = q.usage[tenant] or zeros()
  return q.usage[tenant]
end

-- Add the tokens of `count` tasks, whose result's fields are `json`.
function usage.count_tokens(q, tenant, count, json)
  -- Inside a value, such as an error's message, these quotes would be escaped.
  local at = string.find(json, '"usage","{', 1, true)
  if at then
    local added, counts = additions(q, tenant), string.match(json, '[^}]*', at)
    added[PROMPT_TOKENS] = added[PROMPT_TOKENS] + count * (string.match(counts, '"prompt_tokens\\":(%d+)') or 0)
    added[OUTPUT_TOKENS] = added[OUTPUT_TOKENS] + count * (string.match(counts, '"output_tokens\\":(%d+)') or 0)
  end
end

-- Count tasks that have ended in this queue, if they have got an output or an error. No device has read
-- or written the tokens of a result that is from the cache.
function usage.count(q, tenant, count, result)
  if result.status ~= 'ok' and result.status ~= 'error' then
    return
  end
  local added = additions(q, tenant)
  added[TASKS] = added[TASKS] + count
  added[FAILED] = added[FAILED] + (result.status == 'error' and count or 0)
  added[CACHED] = added[CACHED] + (result.is_cached and count or 0)
  if not result.is_cached then
    usage.count_tokens(q, tenant, count, result.json)
  end
end

function usage.charge(q, tenant, seconds)
  if seconds > 0 then
    local added = additions(q, tenant)
    added[DEVICE_US] = added[DEVICE_US] + math.floor(1e6 * seconds + 0.5)
  end
end

function usage.has_day(q, day)
  return call('EXISTS', key_of(q, day)) == 1
end

-- A tenant's record of one day, or nil.
function usage.read(q, tenant, day)
  local stored = call('HGET', key_of(q, day), ' ' .. tenant)
  return stored and cmsgpack.unpack(stored) or nil
end

-- The tokens and the microseconds of device time in a record, which may be nil.
function usage.spent(record)
  return record and record[PROMPT_TOKENS] + record[OUTPUT_TOKENS] or 0, record and record[DEVICE_US] or 0
end

-- The sum that is kept with a record, or nil.
function usage.kept_with(record)
  return record and record[COUNTS + 1]
end

function usage.keep(q, tenant, sum)
  additions(q, tenant)[COUNTS + 1] = sum
end

local function has_budget(q, tenant)
  return q.limits.budget_period and require('lib/usage/budgets').of(q, tenant)
end

local function begin_day(q, day)
  call('PEXPIREAT', key_of(q, day), queue.integer((day + 1) * DAY_MS + q.limits.usage_ttl_ms))
  queue.stamp(q)
  call('HSETNX', q.state, 'first_usage_day', day)
end

function usage.commit(q)
  local day = usage.today(q)
  local key = key_of(q, day)
  for tenant, added in pairs(q.usage) do
    local field = ' ' .. tenant
    local own, others = unpack(call('HMGET', key, field, OTHERS))
    local records = not own and (others and MAX_TENANTS or call('HLEN', key))
    if records and records >= MAX_TENANTS and not has_budget(q, tenant) then
      field, own = OTHERS, others
    end
    local record = own and cmsgpack.unpack(own) or zeros()
    for index = 1, COUNTS do
      record[index] = record[index] + added[index]
    end
    record[COUNTS + 1] = added[COUNTS + 1] or record[COUNTS + 1]
    call('HSET', key, field, cmsgpack.pack(record))
    if records == 0 then
      begin_day(q, day)
    end
  end
end

return usage
