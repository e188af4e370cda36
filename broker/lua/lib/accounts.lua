-- What each tenant's tasks have lately cost, and how much of that it has paid for in the fair order.
--
-- An account is part of a tenant's record. It has the device `seconds` and the `failures` of the recent
-- past, which fade, and the `strikes` that decide whether the tenant is batched apart. For each priority
-- it has the `cost` of one unit of size in seconds, and the virtual time from which its next turn is `due`.
-- A tenant's turn moves that time on by the cost of what it takes, divided by its weight.
local queue = require('lib/queue')
local tenants = require('lib/tenants')

local accounts = {}

local PRIORITIES = { [0] = 'high', 'normal', 'low' }
-- An account is dropped once its tenant has had no task for so long.
local KEPT_MS = 120000
local HALF_LIFE_MS = 30000
-- Each failure is a strike. Strikes also halve with every so many tasks that succeed.
local MAX_STRIKES, FAILING_FROM, HALF_LIFE_TASKS = 4, 1.5, 128
-- How far one measurement moves a tenant's cost, and the cost of the queue's tasks in general.
local OWN_GAIN, QUEUE_GAIN = 0.3, 0.1
local FIRST_COST, LEAST_COST = 1e-3, 1e-7

local function fading(q, account)
  return 0.5 ^ (math.max(0, q.now - account.at) / HALF_LIFE_MS)
end

local function read(q, name, level)
  local account = tenants.account(q, name)
  return account and account[PRIORITIES[level]]
end

-- The account and its part for one priority, for the caller to change.
local function open(q, name, level)
  local account = tenants.account(q, name)
  if not account then
    account = { at = q.now, seconds = 0, failures = 0, strikes = 0 }
    queue.schedule(q, q.prefix .. 'timers', { 'account ' .. name }, q.now + KEPT_MS)
  end
  local factor, priority = fading(q, account), PRIORITIES[level]
  account.seconds, account.failures, account.strikes = account.seconds * factor, account.failures * factor, account.strikes * factor
  account.at, account[priority] = q.now, account[priority] or {}
  tenants.set_account(q, name, account)
  return account, account[priority]
end

-- The cost of a unit of size, and whether that was measured on this tenant's own tasks.
function accounts.cost(q, name, level)
  local own = read(q, name, level)
  return own and own.cost or q.cost or FIRST_COST, own and own.cost and true
end

-- How far before the clock a tenant may start. So one that has been idle goes before those with a
-- backlog, however many they are, and gains only the time of an eighth of a batch by that.
function accounts.lead(q)
  return (q.cost or FIRST_COST) * q.limits.max_batch_size / 8
end

function accounts.due(q, name, level)
  local own = read(q, name, level)
  return own and own.due or -math.huge
end

function accounts.set_due(q, name, level, due)
  select(2, open(q, name, level)).due = due
end

function accounts.is_failing(q, name)
  local account = tenants.account(q, name)
  return account and account.strikes * fading(q, account) >= FAILING_FROM
end

local function blend(old, new, gain)
  return math.max(LEAST_COST, old and old + gain * (new - old) or new)
end

-- Record a worker's `Charge`, which scheduler/charges.py describes. Returns when the tenant is now due.
function accounts.charge(q, name, charge, clock)
  local account, own = open(q, name, charge.level)
  own.due = (own.due or clock) + (charge.seconds - charge.estimate) / tenants.weight(q, name)
  if charge.size > 0 then
    own.cost = blend(own.cost, charge.seconds / charge.size, OWN_GAIN)
    q.cost = blend(q.cost, charge.seconds / charge.size, QUEUE_GAIN)
    queue.set(q, 'cost', q.cost)
  end
  local strikes = account.strikes * 0.5 ^ (math.max(0, charge.tasks - charge.failures) / HALF_LIFE_TASKS)
  account.strikes = math.min(MAX_STRIKES, strikes + charge.failures)
  account.seconds, account.failures = account.seconds + charge.seconds, account.failures + charge.failures
  queue.count(q, 'device_us', math.floor(1e6 * charge.seconds))
  return own.due
end

-- Drop an account that is no longer in use, and return true. Otherwise its timer is set anew.
function accounts.expire(q, name)
  local account = tenants.account(q, name)
  local ends = account and (tenants.total(q, name, 'unstarted') > 0 and q.now or account.at) + KEPT_MS
  if ends and ends > q.now then
    redis.call('ZADD', q.prefix .. 'timers', queue.integer(ends), 'account ' .. name)
    return false
  end
  tenants.set_account(q, name, nil)
  return true
end

return accounts
