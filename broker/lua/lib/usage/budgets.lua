-- Whether a tenant has used up its tokens or its device time for the period, which is a day or a month.
-- It is required only where `q.limits.budget_period` is set, which it is if the queue has any budget.
--
-- What has been spent is read from lib/usage/usage.lua, so a new budget also counts the period's earlier days.
-- Those no longer change. So their sum is kept with today's record, and a check reads only that one.
local calendar = require('lib/usage/calendar')
local queue = require('lib/queue')
local usage = require('lib/usage/usage')

local budgets = {}

-- A tenant's budgets, as `tokens` and `device_s`, or nil if it has neither.
function budgets.of(q, tenant)
  local found = redis.call('HMGET', q.prefix .. 'tenant_settings', 'tokens ' .. tenant, 'tokens *', 'device ' .. tenant, 'device *')
  local own = { tokens = tonumber(found[1] or found[2]), device_s = tonumber(found[3] or found[4]) }
  return next(own) and own
end

-- The period's first day, and the first day after it.
local function period_of(q)
  local today = usage.today(q)
  if q.limits.budget_period == 'day' then
    return today, today + 1
  end
  q.month = q.month or { calendar.month_of(today) }
  return q.month[1], q.month[2]
end

-- The period's days before today on which the queue was used at all, the latest first.
local function earlier_days(q)
  if not q.earlier_days then
    q.earlier_days = {}
    for day = usage.today(q) - 1, period_of(q), -1 do
      q.earlier_days[#q.earlier_days + 1] = usage.has_day(q, day) and day or nil
    end
  end
  return q.earlier_days
end

-- The tokens and the microseconds that a tenant has spent in the period before today, given today's record.
-- Only a month has earlier days, so a kept sum always starts with the month of its record.
local function spent_earlier(q, tenant, record)
  if period_of(q) == usage.today(q) then
    return 0, 0
  elseif usage.kept_with(record) then
    return unpack(usage.kept_with(record))
  end
  local tokens, device_us = 0, 0
  for _, day in ipairs(earlier_days(q)) do
    local earlier = usage.read(q, tenant, day)
    if earlier then
      local more_tokens, more_us = usage.spent(earlier)
      local kept = usage.kept_with(earlier)
      tokens, device_us = tokens + more_tokens + (kept and kept[1] or 0), device_us + more_us + (kept and kept[2] or 0)
      if kept then
        break
      end
    end
  end
  if record or tokens + device_us > 0 then -- So a name that has used nothing leaves nothing behind.
    usage.keep(q, tenant, { tokens, device_us })
  end
  return tokens, device_us
end

-- The budget that a tenant has used up, in words, or false. What this very script adds is not counted.
local function used_up(q, tenant)
  local own = budgets.of(q, tenant)
  if not own then
    return false
  end
  local record = usage.read(q, tenant, usage.today(q))
  local tokens, device_us = usage.spent(record)
  local earlier_tokens, earlier_us = spent_earlier(q, tenant, record)
  if own.tokens and tokens + earlier_tokens >= own.tokens then
    return queue.integer(own.tokens) .. ' tokens'
  end
  return own.device_s and device_us + earlier_us >= 1e6 * own.device_s and own.device_s .. ' s of device time' or false
end

-- Nil if the tenant may have more tasks. Otherwise it has the `message` of a refusal, and the end of the
-- period as a time in `ends_ms` and as a text in `ends`. gateway/errors.py reads the message's last word.
function budgets.check(q, tenant)
  q.used_up = q.used_up or {}
  if q.used_up[tenant] == nil then
    q.used_up[tenant] = used_up(q, tenant)
  end
  if q.used_up[tenant] then
    local _, after = period_of(q)
    local ends = calendar.start_of(after)
    local message = 'the tenant has used its budget of ' .. q.used_up[tenant] .. ' a ' .. q.limits.budget_period
      .. " on the queue '" .. queue.name(q) .. "'; the period ends at " .. ends
    return { message = message, ends = ends, ends_ms = after * usage.DAY_MS }
  end
end

return budgets
