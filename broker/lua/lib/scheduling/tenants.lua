-- What a queue keeps for each tenant: its totals, its account, and the settings that name it.
--
-- The totals are:
--   unstarted   all of its tasks that have not started;
--   limited     those of them that count against the limits, which a job's rows do not;
--   sending     those of these whose results will go to an outbox;
--   forwarded   its chains that are at later stages;
--   bytes:N     what these and its results in outboxes hold, for each priority.
-- lib/scheduling/accounts.lua describes the account. A tenant with none, whose totals are all 0, leaves nothing behind.
local queue = require('lib/queue')

local tenants = {}

local call = redis.call

local function open(q, name)
  local tenant = q.tenants[name]
  if not tenant then
    local stored = call('HGET', q.prefix .. 'tenants', name)
    tenant = { totals = stored and cmsgpack.unpack(stored) or {}, changes = {}, is_changed = false }
    q.tenants[name] = tenant
  end
  return tenant
end

-- A total as it was when the script began.
function tenants.total(q, name, total)
  return open(q, name).totals[total] or 0
end

function tenants.count(q, name, total, change)
  if change ~= 0 then
    local tenant = open(q, name)
    tenant.changes[total], tenant.is_changed = (tenant.changes[total] or 0) + change, true
  end
end

function tenants.count_bytes(q, name, level, change)
  if change ~= 0 then
    queue.count(q, 'bytes', change)
    tenants.count(q, name, 'bytes:' .. level, change)
  end
end

function tenants.account(q, name)
  return open(q, name).totals.account
end

function tenants.set_account(q, name, account)
  local tenant = open(q, name)
  tenant.totals.account, tenant.is_changed = account, true
end

-- `setting` is 'weight' or 'rate'. The answer is nil if the table does not name the tenant.
function tenants.setting(q, setting, name)
  return tonumber(call('HGET', q.prefix .. 'tenant_settings', setting .. ' ' .. name))
end

function tenants.weight(q, name)
  return q.limits.weighted and tenants.setting(q, 'weight', name) or 1
end

function tenants.commit(q)
  for name, tenant in pairs(q.tenants) do
    local totals = tenant.totals
    for total, change in pairs(tenant.changes) do
      local sum = (totals[total] or 0) + change
      totals[total] = sum > 0 and sum or nil
    end
    if tenant.is_changed and next(totals) then
      call('HSET', q.prefix .. 'tenants', name, cmsgpack.pack(totals))
    elseif tenant.is_changed then
      call('HDEL', q.prefix .. 'tenants', name)
    end
  end
end

return tenants
