-- Stores the entries that a script has changed, and brings all that is derived from them into line.
--
-- For each entry, what its old record had in the indexes and totals is taken off, and what the new
-- one has is added. Only the differences are written, with one command for each key.
local entries = require('lib/entries')
local lanes = require('lib/lanes')
local queue = require('lib/queue')
local tenants = require('lib/tenants')

local indexes = {}

local call = redis.call

local OLD, NEW = 1, 2

-- The index by age in which each state is listed.
indexes.LISTED_AS = {
  waiting = 'waiting', deferred = 'waiting', held = 'waiting',
  delayed = 'delayed', running = 'running', forwarded = 'forwarded',
}

-- The time from which a range's age counts. A delayed one is as old as its stored inputs.
function indexes.age_from(range)
  return range.state == 'delayed' and math.floor(range.stored / 1000) or range.since
end

function indexes.age_member(entry, range)
  return string.format('%013d:%d:%s', indexes.age_from(range), range.ticket, entry.name)
end

-- Returns the time and the entry's name.
function indexes.read_age_member(member)
  local since, name = string.match(member, '^(%d+):%d+:(.*)$')
  return tonumber(since), name
end

-- A writer gets an index's key, the members to add and to remove, and its details.
local function write_set(_, key, added, removed)
  queue.bulk('SADD', key, added)
  queue.bulk('SREM', key, removed)
end

local function write_by_age(_, key, added, removed)
  local scored = {}
  for index = 1, #added do
    scored[2 * index - 1], scored[2 * index] = '0', added[index]
  end
  queue.bulk('ZADD', key, scored)
  queue.bulk('ZREM', key, removed)
end

local function write_schedule(q, _, added, removed, schedule)
  queue.bulk('ZREM', schedule.key, removed)
  if added[1] then
    queue.schedule(q, schedule.key, added, schedule.due)
  end
end

local function write_lane(q, _, added, removed, lane)
  lanes.update(q, lane, added, removed)
end

local function write_inputs(_, key, _, removed)
  queue.bulk('XDEL', key, removed)
end

-- `changes` lists the indexes in the order in which they were met, and also has them under their keys.
local function index_of(changes, key, writer, details)
  local index = changes[key]
  if not index then
    index = { key = key, writer = writer, details = details, members = {}, sides = {} }
    changes[key], changes[#changes + 1] = index, index
  end
  return index
end

-- Note that the old or the new records have a member. Returns whether it is only in this one so far.
local function note(index, member, side)
  local sides = index.sides[member]
  if not sides then
    index.members[#index.members + 1] = member
  end
  index.sides[member] = (not sides or sides == side) and side or OLD + NEW
  return not sides
end

local function schedule_of(changes, key, due)
  return index_of(changes, key .. queue.integer(due), write_schedule, { key = key, due = due })
end

local function note_lane(q, changes, entry, range, side)
  local lane = { scope = lanes.scope_of(entry), level = entry.options.level, tenant = entry.options.tenant }
  local index = index_of(changes, lanes.key(q, lane.scope, lane.level, lane.tenant), write_lane, lane)
  if note(index, lanes.member(entry, range), side) and side == NEW and range.state == 'deferred' then
    index.details.has_paid = true
  end
end

local function note_unended(q, changes, entry, range, side)
  local prefix, state = q.prefix, range.state
  note(index_of(changes, prefix .. 'by_age:' .. indexes.LISTED_AS[state], write_by_age), indexes.age_member(entry, range), side)
  if range.stored then
    note(index_of(changes, prefix .. 'inputs', write_inputs), range.stored, side)
  end
  if entry.route.job then
    note(index_of(changes, prefix .. 'job:' .. entry.route.job .. ':open', write_set), entry.name, side)
  end
  if entries.IN_LANE[state] then
    note_lane(q, changes, entry, range, side)
  elseif state == 'delayed' then
    local delayed = schedule_of(changes, prefix .. 'delayed', range.since)
    for offset = range.first, range.first + range.count - 1 do
      note(delayed, entries.address(entry, offset), side)
    end
  end
  -- Only its worker knows whether a held task has started, so the worker watches that deadline.
  if entry.deadline and (entries.IN_LANE[state] or state == 'delayed') then
    note(schedule_of(changes, prefix .. 'timers', entry.deadline), 'deadline ' .. entry.name, side)
  end
end

local function note_entry(q, changes, entry, side)
  local sign, unstarted, forwarded, bytes = side == NEW and 1 or -1, 0, 0, 0
  for _, range in ipairs(entry.ranges) do
    if range.worker then
      note(index_of(changes, q.prefix .. 'held:' .. range.worker, write_set), entry.name, side)
    end
    if entries.UNENDED[range.state] then
      note_unended(q, changes, entry, range, side)
      queue.count(q, range.state, sign * range.count)
    end
    if entries.UNSTARTED[range.state] then
      unstarted = unstarted + sign * range.count
    elseif range.state == 'forwarded' then
      forwarded, bytes = forwarded + sign * range.count, bytes + sign * range.count * range.bytes
    end
  end
  return unstarted, forwarded, bytes
end

local function note_change(q, changes, entry)
  local unstarted, forwarded, bytes = 0, 0, 0
  if entry.record then
    unstarted, forwarded, bytes = note_entry(q, changes, entries.decode(q, entry.name, entry.record), OLD)
  end
  local more_unstarted, more_forwarded, more_bytes = note_entry(q, changes, entry, NEW)
  local tenant = entry.options.tenant
  unstarted = unstarted + more_unstarted
  tenants.count(q, tenant, 'unstarted', unstarted)
  tenants.count_bytes(q, tenant, entry.options.level, bytes + more_bytes)
  if not entry.route.job then
    tenants.count(q, tenant, 'forwarded', forwarded + more_forwarded)
    for _, total in ipairs({ 'limited', lanes.is_sending(entry) and 'sending' or nil }) do
      queue.count(q, total, unstarted)
      tenants.count(q, tenant, total, unstarted)
    end
  end
end

-- A record whose tasks have all ended expires with the last of their results.
local function store(q, entry)
  local key, columns = entries.key(q, entry.name), q.prefix .. 'columns:' .. entry.name
  if entries.has(entry, entries.UNENDED) then
    call('SET', key, entries.encode(entry))
    for column, values in pairs(entry.new_columns or {}) do
      call('HSET', columns, column, values)
    end
    return
  end
  local expires = entry.keep_until or 0
  for _, range in ipairs(entry.ranges) do
    expires = math.max(expires, range.expires or 0)
  end
  if expires > q.now then
    call('SET', key, entries.encode(entry), 'PXAT', queue.integer(expires))
  else
    call('DEL', key)
  end
  if entry.columns then
    call('UNLINK', columns)
  end
end

function indexes.commit(q)
  local changes = {}
  for stored in pairs(q.new_inputs) do
    note(index_of(changes, q.prefix .. 'inputs', write_inputs), stored, OLD)
  end
  for _, entry in ipairs(q.changed_entries) do
    entries.join_ranges(entry)
    note_change(q, changes, entry)
  end
  for _, index in ipairs(changes) do
    local added, removed = {}, {}
    for _, member in ipairs(index.members) do
      local list = index.sides[member] == NEW and added or index.sides[member] == OLD and removed
      if list then
        list[#list + 1] = member
      end
    end
    index.writer(q, index.key, added, removed, index.details)
  end
  for _, entry in ipairs(q.changed_entries) do
    store(q, entry)
  end
end

return indexes
