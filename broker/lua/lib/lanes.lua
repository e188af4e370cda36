-- The order of waiting tasks.
--
-- A lane has a member for each waiting range of one tenant, priority and scope. The member starts
-- with the ticket of the range's last task. Tickets are equally long, so members sort as text, and a
-- member stays as it is when a pull takes the range's first tasks.
--
-- Each priority and scope has a set of turns: the tenants that have a lane there, scored by the virtual
-- time at which each is served next. An empty lane leaves no key and no score.
local entries = require('lib/entries')
local queue = require('lib/queue')
local tenants = require('lib/tenants')

local lanes = {}

local call = redis.call

-- A scope is the instance that tasks are pinned to, or ''. It ends in this for tasks whose results
-- will go to an outbox, so that they can be held back while their tenant's other tasks go on.
lanes.SENDING = '{sending}'

local LEVELS = { [0] = '0:', '1:', '2:' }

function lanes.key(q, scope, level, tenant)
  return q.prefix .. 'lane:' .. LEVELS[level] .. scope .. ' ' .. tenant
end

function lanes.turns_key(q, scope, level)
  return q.prefix .. 'turns:' .. LEVELS[level] .. scope
end

-- A later stage of a chain is never held back, since chains in a circle would wait for each other.
function lanes.is_sending(entry)
  local options, route = entry.options, entry.route
  return (options['then'] or options.notify or route.celery) and not route.origin
end

function lanes.scope_of(entry)
  return (entry.instance or '') .. (lanes.is_sending(entry) and lanes.SENDING or '')
end

-- Returns the scope's instance or '', and whether its tasks are sending.
function lanes.read_scope(scope)
  local instance, rest = string.match(scope, '^([^{]*)(.*)$')
  return instance, rest ~= ''
end

function lanes.member(entry, range)
  local options = entry.options
  options.key_digest = options.key_digest or options.batch_key and string.sub(redis.sha1hex(options.batch_key), 1, 12) or ''
  local last = entries.ticket_of(range, range.first + range.count - 1)
  return string.format('%d:%d:%s:%s', last, options.size, options.key_digest, entry.name)
end

-- Returns the last ticket, each task's size, a digest of the batch key, and the entry's name.
function lanes.read_member(member)
  local last, size, key, name = string.match(member, '^(%d+):(%d+):(%x*):(.*)$')
  return tonumber(last), tonumber(size), key, name
end

-- The waiting range of an entry whose last task has this ticket, with that entry, or nothing if Redis has lost them.
function lanes.range_ending_at(q, name, last)
  local entry = entries.load(q, name)
  for index = 1, entry and #entry.ranges or 0 do
    local range = entry.ranges[index]
    if entries.IN_LANE[range.state] and entries.ticket_of(range, range.first + range.count - 1) == last then
      return entry, range
    end
  end
end

-- The same for a member.
function lanes.range_of(q, member)
  local last, _, _, name = lanes.read_member(member)
  return lanes.range_ending_at(q, name, last)
end

function lanes.clock(q, level)
  return tonumber(call('HGET', q.state, 'clock:' .. level)) or 0
end

-- A tenant joins at the clock, so idle time earns nothing, and its turn comes once the clock has
-- passed the size of its oldest task. One with deferred tasks has paid for them, and goes to the front.
function lanes.join_turns(q, scope, level, tenant, oldest_member, has_paid)
  local turns, clock = lanes.turns_key(q, scope, level), lanes.clock(q, level)
  if has_paid then
    call('ZADD', turns, 'LT', clock, tenant)
  else
    local _, size = lanes.read_member(oldest_member)
    local lateness = call('ZCARD', turns) * 1e-9 -- Among equals, arrival decides, and not the name.
    call('ZADD', turns, clock + (size + lateness) / tenants.weight(q, tenant), tenant)
  end
  queue.signal(q, 'work')
  if scope ~= '' and not q.scopes[scope] then
    q.scopes[scope] = true
    queue.set(q, 'scopes', cmsgpack.pack(q.scopes))
  end
end

-- The tenant joins the turns if this is a new lane, or if the range has been deferred.
function lanes.add(q, entry, range)
  local options, scope, member = entry.options, lanes.scope_of(entry), lanes.member(entry, range)
  local key, has_paid = lanes.key(q, scope, options.level, options.tenant), range.state == 'deferred'
  local is_new = key ~= q.last_lane and call('EXISTS', key) == 0
  call('ZADD', key, '0', member)
  q.last_lane = key
  if is_new or has_paid then
    lanes.join_turns(q, scope, options.level, options.tenant, member, has_paid)
  end
end

function lanes.remove(q, entry, range)
  local options, scope = entry.options, lanes.scope_of(entry)
  local key = lanes.key(q, scope, options.level, options.tenant)
  call('ZREM', key, lanes.member(entry, range))
  if call('EXISTS', key) == 0 then
    call('ZREM', lanes.turns_key(q, scope, options.level), options.tenant)
  end
end

-- Take a lane out of the turns for a while, so that it costs pulls nothing.
function lanes.throttle(q, scope, level, tenant, wait_ms)
  if call('ZREM', lanes.turns_key(q, scope, level), tenant) == 1 then
    queue.schedule(q, q.prefix .. 'throttled', { LEVELS[level] .. scope .. ' ' .. tenant }, q.now + wait_ms)
  end
end

-- The scope, level and tenant of a member of `throttled`. Nothing for '', which is the whole queue.
function lanes.read_throttled(member)
  local level, scope, tenant = string.match(member, '^(%d):([^ ]*) (.*)$')
  return scope, tonumber(level), tenant
end

return lanes
