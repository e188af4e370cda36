-- The instances that tasks can be pinned to.
--
-- For each instance, the hash `instances` has a ticket, a space and the instance's worker. The ticket
-- is the last one before the instance came up, or 0 while it is down. Once an instance has gone down,
-- any instance may run the tasks that were pinned to it.
local queue = require('lib/queue')

local instances = {}

local call = redis.call

local function key_of(q)
  return q.prefix .. 'instances'
end

-- The ticket after which it came up, 0 if it is down, or nil if no worker has it.
function instances.up_since(q, instance)
  local listed = call('HGET', key_of(q), instance)
  return listed and tonumber(string.match(listed, '^%d+')) or nil
end

-- Whether a task with this ticket should wait for the instance.
function instances.takes(q, instance, ticket)
  local since = instances.up_since(q, instance) or 0
  return since > 0 and ticket > since
end

function instances.count(q)
  return call('HLEN', key_of(q))
end

-- Replace a worker's instances. `own` tells for each whether it is up.
function instances.set(q, worker, own)
  local listed, since = call('HGETALL', key_of(q)), {}
  for index = 1, #listed, 2 do
    local ticket, owner = string.match(listed[index + 1], '^(%d+) (.*)$')
    since[listed[index]] = ticket ~= '0' and ticket or nil
    if owner == worker and own[listed[index]] == nil then
      call('HDEL', key_of(q), listed[index])
    end
  end
  for instance, is_up in pairs(own) do
    local ticket = is_up and (since[instance] or queue.integer(queue.take_tickets(q, 1))) or '0'
    call('HSET', key_of(q), instance, ticket .. ' ' .. worker)
  end
end

return instances
