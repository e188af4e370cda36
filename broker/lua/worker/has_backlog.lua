#!lua flags=no-writes
-- Return 1 if the queue has tasks that are worth loading an instance for, and otherwise 0. If some
-- worker already has an instance ready, a task counts only after it has waited for a second.
local lanes = require('lib/scheduling/lanes')
local script = require('lib/script')
local workers = require('lib/workers')

local GRACE_US = 1e6

local function oldest_ticket(q)
  local oldest = math.huge
  for _, scope in ipairs({ '', lanes.SENDING }) do
    for level = 0, 2 do
      local tenant = redis.call('ZRANGE', lanes.turns_key(q, scope, level), '0', '0')[1]
      local member = tenant and redis.call('ZRANGE', lanes.key(q, scope, level, tenant), '0', '0')[1]
      oldest = member and math.min(oldest, (lanes.read_member(member))) or oldest
    end
  end
  return oldest
end

return script.run(KEYS, ARGV, function(q)
  local oldest = not q.is_paused and q.totals.waiting + q.totals.deferred > 0 and oldest_ticket(q) or math.huge
  if oldest == math.huge then
    return 0
  end
  for _, worker in ipairs(q.now_us - oldest < GRACE_US and workers.live_with(q, 'counts') or {}) do
    if cjson.decode(worker[2]).instances[1] then
      return 0
    end
  end
  return 1
end)
