-- What a pull sees of the turns and the lanes. Nothing in Redis changes before the script ends, so
-- each is read from its start, and only as far as the pull gets.
--
-- A backlog is all that one `tenant` has waiting at one `level`, in the scopes that the pull may take
-- from. Its `tag` is the virtual time of its next turn. A member of one of its lanes is read into a
-- table with the `text`, `scope`, `size` and batch `key`, and is marked once it is `taken`.
local accounts = require('lib/scheduling/accounts')
local lanes = require('lib/scheduling/lanes')
local queue = require('lib/queue')

local backlogs = {}

local call = redis.call

local FIRST_READ, NONE = 8, {}

-- The pull's room for tasks of one priority and scope. A priority's spare room does not widen an instance's own.
function backlogs.room(pull, level, scope)
  local instance, spare = pull.instances[scope], pull.spare[level]
  if instance == '' then
    return math.max(math.min(pull.room, pull.rooms['']), spare)
  end
  return math.min(math.max(pull.room, spare), pull.rooms[instance])
end

local function known_of(pull, level)
  pull.levels[level] = pull.levels[level] or { by_tenant = {}, depth = 0, is_whole = false }
  return pull.levels[level]
end

local function add_backlog(known, level, tenant, tag)
  local backlog = {
    tenant = tenant, level = level, tag = tag, lanes = {}, closed = NONE, is_moved = false, is_empty = false, is_out = false,
  }
  known.by_tenant[tenant], known[#known + 1] = backlog, backlog
  return backlog
end

-- A priority's backlogs, with at least the first `depth` of each scope among them.
function backlogs.of_level(q, pull, level, depth)
  local known = known_of(pull, level)
  if depth > known.depth and not known.is_whole then
    known.depth, known.is_whole = math.max(depth, FIRST_READ, 4 * known.depth), true
    for _, scope in ipairs(pull.scopes) do
      local last = queue.integer(known.depth - 1)
      local flat = backlogs.room(pull, level, scope) > 0 and call('ZRANGE', lanes.turns_key(q, scope, level), '0', last, 'WITHSCORES') or {}
      known.is_whole = known.is_whole and #flat < 2 * known.depth
      for at = 1, #flat, 2 do
        local tenant, tag = flat[at], tonumber(flat[at + 1])
        local backlog = known.by_tenant[tenant] or add_backlog(known, level, tenant, tag)
        backlog.lanes[scope] = backlog.lanes[scope] or { at = 1, is_whole = false, has_turn = true }
        backlog.tag = backlog.is_moved and backlog.tag or math.min(backlog.tag, tag)
      end
    end
  end
  return known
end

-- One tenant's backlog, before any other has been read.
function backlogs.named(q, pull, level, tenant)
  return add_backlog(known_of(pull, level), level, tenant, accounts.due(q, tenant, level))
end

-- How many tenants have shared tasks of a priority, as far as that is cheap to tell.
function backlogs.count(q, pull, level)
  local known = pull.levels[level]
  known.count = known.count or known.is_whole and #known or math.max(#known, call('ZCARD', lanes.turns_key(q, '', level)))
  return known.count
end

-- How many of a priority's backlogs the pull has taken whole.
function backlogs.count_emptied(pull, level)
  local count = 0
  for _, backlog in ipairs(known_of(pull, level)) do
    count = count + (backlog.is_empty and 1 or 0)
  end
  return count
end

local function append(lane, scope, text)
  local last, size, key, name = lanes.read_member(text)
  lane[#lane + 1] = { text = text, scope = scope, last = last, size = size, key = key, name = name, taken = false }
end

-- A lane, with at least `count` members from its first untaken one on, if it has so many.
local function lane_of(q, pull, backlog, scope, count)
  local lane = backlog.lanes[scope] or { at = 1, is_whole = false }
  backlog.lanes[scope] = lane
  while true do
    while lane[lane.at] and lane[lane.at].taken do
      lane.at = lane.at + 1
    end
    if lane.is_whole or #lane - lane.at + 1 >= count then
      break
    end
    local more = math.max(count, FIRST_READ, 2 * #lane)
    local key = lanes.key(q, scope, backlog.level, backlog.tenant)
    local members = call('ZRANGE', key, queue.integer(#lane), queue.integer(#lane + more - 1))
    for _, text in ipairs(members) do
      append(lane, scope, text)
    end
    lane.is_whole, pull.members_read = #members < more, pull.members_read + #members + 4
    if #lane == 0 and lane.has_turn then -- Redis has lost the lane.
      call('ZREM', lanes.turns_key(q, scope, backlog.level), backlog.tenant)
    end
  end
  while lane.is_whole and lane.later and lane.later[1] do
    append(lane, scope, table.remove(lane.later, 1))
  end
  return lane
end

-- Add a member that joins the back of a lane during the pull.
function backlogs.add(backlog, scope, text)
  local lane = backlog.lanes[scope]
  lane.later = lane.later or {}
  table.insert(lane.later, text)
end

-- The oldest member that the pull could take, or nil. With `in_any_scope`, room is not asked for.
function backlogs.oldest(q, pull, backlog, in_any_scope)
  local oldest
  for index = 1, #pull.scopes do
    local scope = pull.scopes[index]
    if not backlog.closed[scope] and (in_any_scope or backlogs.room(pull, backlog.level, scope) > 0) then
      local lane = lane_of(q, pull, backlog, scope, 1)
      local member = lane[lane.at]
      oldest = member and (not oldest or member.text < oldest.text) and member or oldest
    end
  end
  return oldest
end

-- The first untaken members in all scopes, oldest first.
function backlogs.first_members(q, pull, backlog, count)
  local members = {}
  for _, scope in ipairs(pull.scopes) do
    local lane = not backlog.closed[scope] and lane_of(q, pull, backlog, scope, count) or { at = 1 }
    for at = lane.at, math.min(#lane, lane.at + count - 1) do
      members[#members + 1] = not lane[at].taken and lane[at] or nil
    end
  end
  if #pull.scopes > 1 then
    table.sort(members, function(one, other) return one.text < other.text end)
  end
  return members
end

-- Move a tenant's turn on by what so much of its tasks is expected to cost. Returns the virtual time
-- at which that starts, and those seconds.
function backlogs.pay(q, pull, backlog, size)
  local tenant, level = backlog.tenant, backlog.level
  local start = math.max(backlog.tag, accounts.due(q, tenant, level), pull.clocks[level] - accounts.lead(q))
  local seconds = size * accounts.cost(q, tenant, level)
  backlog.is_empty = not backlogs.oldest(q, pull, backlog, true)
  backlog.is_out = backlog.is_empty
  backlog.tag, backlog.is_moved = accounts.pay(q, tenant, level, start, seconds, backlog.is_empty), true
  return start, seconds
end

-- Take a tenant's lanes of one priority in these scopes out of this pull, and out of the turns for a while.
function backlogs.throttle(q, pull, scopes, level, tenant, wait_ms)
  local backlog = pull.levels[level] and pull.levels[level].by_tenant[tenant]
  for _, scope in ipairs(scopes) do
    lanes.throttle(q, scope, level, tenant, wait_ms)
    if backlog then
      backlog.closed = backlog.closed == NONE and {} or backlog.closed
      backlog.closed[scope] = true
    end
  end
end

-- Store the tags that have moved. A tenant has one virtual time in all scopes.
function backlogs.write_tags(q, pull)
  for level, known in pairs(pull.levels) do
    local scored = { 'XX' }
    for _, backlog in ipairs(known) do
      if backlog.is_moved and not backlog.is_empty then
        scored[#scored + 1] = backlog.tag
        scored[#scored + 1] = backlog.tenant
      end
    end
    for _, scope in ipairs(scored[2] and pull.scopes or {}) do
      call('ZADD', lanes.turns_key(q, scope, level), unpack(scored))
    end
  end
end

return backlogs
