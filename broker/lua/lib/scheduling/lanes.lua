-- The order of waiting tasks.
--
-- A lane has a member for each waiting range of one tenant, priority and scope. The member starts
-- with the ticket of the range's last task. Tickets are equally long, so members sort as text, and a
-- member stays as it is when a pull takes the range's first tasks.
--
-- Each priority and scope has a set of turns: the tenants that have a lane there, scored by the virtual
-- time at which each is served next, which is its tag. An empty lane leaves no key and no score.
local accounts = require('lib/scheduling/accounts')
local entries = require('lib/entries')
local queue = require('lib/queue')

local lanes = {}

local call = redis.call

-- A scope is the instance that tasks are pinned to, or ''. It ends in this for tasks whose results
-- will go to an outbox, so that they can be held back while their tenant's other tasks go on.
lanes.SENDING = '{sending}'

local LEVELS = { [0] = '0:', '1:', '2:' }
-- The lengths at which a growing lane's lead is looked at again.
local GROWN = { [8] = true, [32] = true, [128] = true }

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

-- A priority's clock as it was when the script began.
function lanes.clock(q, level)
  return tonumber(q.stored_clocks[level + 1]) or 0
end

-- A task that finds the queue empty needs no look at the lanes or the turns.
local function has_any_lane(q)
  return q.last_lane or q.totals.waiting + q.totals.deferred > 0
end

local function length(q, key)
  return has_any_lane(q) and call('ZCARD', key) or 0
end

-- A tenant joins a little before the clock, so that idle time earns it no more than that, unless it has
-- yet to pay for what it took before. Among equals, arrival decides, and not the name.
local function first_tag(q, turns, level, tenant, size)
  local lateness = math.min(length(q, turns) * 1e-5, 0.4)
  return math.max(accounts.due(q, tenant, level), lanes.clock(q, level) - accounts.lead(q, size) * (1 - lateness))
end

-- `size` is what the tenant brings, where that is known.
function lanes.join_turns(q, scope, level, tenant, size)
  local turns = lanes.turns_key(q, scope, level)
  call('ZADD', turns, 'NX', first_tag(q, turns, level, tenant, size), tenant)
  queue.signal(q, 'work')
  if scope ~= '' and not q.scopes[scope] then
    q.scopes[scope] = true
    queue.set(q, 'scopes', cmsgpack.pack(q.scopes))
  end
end

-- Correct a tenant's turn by what its tasks have really cost. No refund puts it before a newcomer.
function lanes.charge(q, tenant, charge)
  local level, clock = charge.level, lanes.clock(q, charge.level)
  local due = accounts.charge(q, tenant, charge, clock)
  if not has_any_lane(q) then
    return
  end
  local tag = math.max(due, clock - accounts.lead(q) / 2)
  call('ZADD', lanes.turns_key(q, '', level), 'XX', tag, tenant)
  for scope in pairs(q.scopes) do
    call('ZADD', lanes.turns_key(q, scope, level), 'XX', tag, tenant)
  end
end

-- The tenant joins the turns if this is a new lane. Deferred tasks wake the workers too. A backlog that
-- comes in small pieces loses its lead as it grows, like one that comes at once.
function lanes.add(q, entry, range)
  local options, scope = entry.options, lanes.scope_of(entry)
  local level, tenant, key = options.level, options.tenant, lanes.key(q, scope, options.level, options.tenant)
  local members = 1 + (key == q.last_lane and q.last_members or length(q, key))
  local size = members * range.count * options.size
  call('ZADD', key, '0', lanes.member(entry, range))
  if members == 1 or range.state == 'deferred' then
    lanes.join_turns(q, scope, level, tenant, size)
  elseif GROWN[members] and size > q.limits.max_batch_size / 8 then
    local turns = lanes.turns_key(q, scope, level)
    call('ZADD', turns, 'XX', 'GT', first_tag(q, turns, level, tenant, size), tenant)
  end
  q.last_lane, q.last_members = key, members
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

-- The scope, level and tenant of a member of `throttled`. Nothing for a job, or for '', the whole queue.
function lanes.read_throttled(member)
  local level, scope, tenant = string.match(member, '^(%d):([^ ]*) (.*)$')
  return scope, tonumber(level), tenant
end

return lanes
