-- What each tenant's tasks have lately cost, and how much of that it has paid for in the fair order.
--
-- An account is part of a tenant's record. It has the device `seconds` and the `failures` of the recent
-- past, which fade, and the `strikes` that decide whether the tenant is batched apart. For each priority
-- it has the `cost` of one unit of size in seconds, the `size` on which that was measured, and the virtual
-- time from which its next turn is `due`. A turn moves that time on by the cost of what it takes, divided
-- by the tenant's weight. Its `credit` is virtual time that it has paid too much, and pays for its next turns.
local constants = require('constants')
local queue = require('lib/queue')
local tenants = require('lib/scheduling/tenants')

local accounts = {}

local PRIORITIES = { [0] = 'high', 'normal', 'low' }
-- An account is dropped once its tenant has had no task for so long.
local KEPT_MS = 120000
-- Each failure is a strike. Strikes also halve with every so many tasks that succeed.
local MAX_STRIKES, HALF_LIFE_TASKS = 4, 128
-- What each new measurement leaves of the older ones' weight in a tenant's cost, and how far it moves the
-- cost of the queue's tasks in general.
local COST_KEPT, QUEUE_GAIN = 0.97, 0.1
local FIRST_COST, MIN_COST = 1e-3, 1e-7

local function fading(q, account)
  return 0.5 ^ (math.max(0, q.now - account.at) / constants.HALF_LIFE_MS)
end

local function read(q, name, level)
  local account = tenants.account(q, name)
  return account and account[PRIORITIES[level]]
end

-- No worker needs waking for it, since only one that is awake opens an account.
local function set_timer(q, name, at)
  redis.call('ZADD', q.prefix .. 'timers', queue.integer(at), 'account ' .. name)
end

-- The account and its part for one priority, for the caller to change.
local function open(q, name, level)
  local account = tenants.account(q, name)
  if not account then
    account = { at = q.now, seconds = 0, failures = 0, strikes = 0 }
    set_timer(q, name, q.now + KEPT_MS)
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

-- How far before the clock a tenant may start: the time of an eighth of a batch. So one that has been
-- idle goes before those with a backlog, however many they are. The lead shrinks quickly for a tenant that
-- brings more than that `size`, so that a few tasks also pass any number of backlogs that are new.
function accounts.lead(q, size)
  local eighth = q.limits.max_batch_size / 8
  local excess = math.min(math.max(1, (size or 0) / eighth), 8)
  return (q.cost or FIRST_COST) * eighth / excess ^ 2
end

function accounts.due(q, name, level)
  local own = read(q, name, level)
  return own and own.due or -math.huge
end

-- Pay for a turn that starts at a virtual time. Returns when the next is due. Credit ends with the backlog.
function accounts.pay(q, name, level, start, seconds, is_last)
  local _, own = open(q, name, level)
  local owed = seconds / tenants.weight(q, name) - (own.credit or 0)
  own.due, own.credit = start + math.max(0, owed), owed < 0 and not is_last and -owed or nil
  return own.due
end

function accounts.is_failing(q, name)
  local account = tenants.account(q, name)
  return account and account.strikes * fading(q, account) >= constants.FAILING_FROM
end

local function blend(old, new, gain)
  return math.max(MIN_COST, old and old + gain * (new - old) or new)
end

-- A refund moves a turn no further than to the clock. The rest becomes credit if more tasks wait. Without
-- that, a tenant whose costs vary would pay for each expensive batch, and get little back for a cheap one.
local function correct(q, name, own, charge, clock)
  local due = own.due or clock
  local corrected = due + (charge.seconds - charge.estimate) / tenants.weight(q, name) - (own.credit or 0)
  own.due = math.max(corrected, math.min(due, clock))
  own.credit = own.due > corrected and tenants.total(q, name, 'unstarted') > charge.tasks and own.due - corrected or nil
end

-- Record a worker's `Charge`, which base/records.py describes. Returns when the tenant is now due.
function accounts.charge(q, name, charge, clock)
  local account, own = open(q, name, charge.level)
  correct(q, name, own, charge, clock)
  if charge.size > 0 then
    own.size = (own.size or 0) * COST_KEPT + charge.size
    own.cost = blend(own.cost, charge.seconds / charge.size, charge.size / own.size)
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
    set_timer(q, name, ends)
    return false
  end
  tenants.set_account(q, name, nil)
  return true
end

return accounts
