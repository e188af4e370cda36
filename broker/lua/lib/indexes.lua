-- Stores the entries that a script has changed, and updates all that is derived from them, such as the
-- lanes, the workers' holdings, the timers and the totals.
--
-- Each entry is compared with what it was `before`. An index has an `identify` function. For a range,
-- that returns one or two values which identify its member in the index, or nothing if it has no
-- member. A member that is only in the new entry is added, and one that is only in the old entry is
-- removed.
local entries = require('lib/entries')
local lanes = require('lib/scheduling/lanes')
local queue = require('lib/queue')
local tenants = require('lib/scheduling/tenants')

local indexes = {}

local call = redis.call

local UNSTARTED, UNENDED, IN_LANE = entries.UNSTARTED, entries.UNENDED, entries.IN_LANE

-- The index by age in which each state is listed.
local LISTED_AS = {
  waiting = 'waiting', deferred = 'waiting', held = 'waiting', sharing = 'waiting',
  delayed = 'delayed', running = 'running', forwarded = 'forwarded',
}
indexes.LISTED_AS = LISTED_AS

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

local BY_LANE = {
  identify = function(entry, range)
    return IN_LANE[range.state] and range.ticket + range.first + range.count - range.from, entry.instance
  end,
  add = lanes.add,
  remove = lanes.remove,
}

local BY_AGE = {
  identify = function(_, range)
    return LISTED_AS[range.state], range.ticket
  end,
  add = function(q, entry, range)
    call('ZADD', q.prefix .. 'by_age:' .. LISTED_AS[range.state], '0', indexes.age_member(entry, range))
  end,
  remove = function(q, entry, range)
    call('ZREM', q.prefix .. 'by_age:' .. LISTED_AS[range.state], indexes.age_member(entry, range))
  end,
}

local BY_WORKER = {
  identify = function(_, range)
    return range.worker
  end,
  add = function(q, entry, range)
    call('SADD', q.prefix .. 'held:' .. range.worker, entry.name)
  end,
  remove = function(q, entry, range)
    call('SREM', q.prefix .. 'held:' .. range.worker, entry.name)
  end,
}

-- Both sides are in the order of their offsets, so each search starts where the last one ended.
local function apply(q, identify, action, entry, other)
  local ranges, others, at = entry.ranges, other.ranges, 1
  for index = 1, #ranges do
    local first, second = identify(entry, ranges[index])
    for _ = 1, first and #others or 0 do
      local other_first, other_second = identify(other, others[at])
      if other_first == first and other_second == second then
        first = nil
        break
      end
      at = at % #others + 1
    end
    if first then
      action(q, entry, ranges[index])
    end
  end
end

local function update(q, index, entry)
  apply(q, index.identify, index.remove, entry.before, entry)
  apply(q, index.identify, index.add, entry, entry.before)
end

local function stored_id(_, range)
  return range.stored
end

local function delete_inputs(q, _, range)
  call('XDEL', q.prefix .. 'inputs', range.stored)
end

-- A delayed range has a member for each task, so that those which are due can be counted.
local function update_delays(q, entry)
  local function addresses(range)
    local list = {}
    for index = 1, range.count do
      list[index] = entries.address(entry, range.first + index - 1)
    end
    return list
  end
  update(q, {
    identify = function(_, range)
      return range.state == 'delayed' and range.ticket + range.first - range.from, range.count
    end,
    add = function(_, _, range)
      queue.schedule(q, q.prefix .. 'delayed', addresses(range), range.since)
    end,
    remove = function(_, _, range)
      queue.bulk('ZREM', q.prefix .. 'delayed', addresses(range))
    end,
  }, entry)
end

local function update_deadline(q, entry)
  local was_watched, is_watched = entries.has(entry.before, entries.EXPIRING), entries.has(entry, entries.EXPIRING)
  if is_watched and not was_watched then
    queue.schedule(q, q.prefix .. 'timers', { 'deadline ' .. entry.name }, entry.deadline)
  elseif was_watched and not is_watched then
    call('ZREM', q.prefix .. 'timers', 'deadline ' .. entry.name)
  end
end

-- Add an entry's tasks to the queue's totals of states, or with a `sign` of -1, take them off. Returns
-- the same change to the counts of unstarted and of forwarded tasks, and to the bytes of those.
local function count_states(q, entry, sign)
  local ranges, changes, unstarted, forwarded, bytes = entry.ranges, q.total_changes, 0, 0, 0
  for index = 1, #ranges do
    local range = ranges[index]
    local state, count = range.state, sign * range.count
    if UNENDED[state] then
      changes[state] = (changes[state] or 0) + count
    end
    if UNSTARTED[state] then
      unstarted = unstarted + count
    elseif state == 'forwarded' then
      forwarded, bytes = forwarded + count, bytes + count * range.bytes
    end
  end
  return unstarted, forwarded, bytes
end

local function update_totals(q, entry)
  local unstarted, forwarded, bytes = count_states(q, entry.before, -1)
  local more_unstarted, more_forwarded, more_bytes = count_states(q, entry, 1)
  local tenant, is_limited = entry.options.tenant, not entry.route.job
  unstarted = unstarted + more_unstarted
  tenants.count(q, tenant, 'unstarted', unstarted)
  tenants.count(q, tenant, 'forwarded', is_limited and forwarded + more_forwarded or 0)
  tenants.count_bytes(q, tenant, entry.options.level, bytes + more_bytes)
  if is_limited and unstarted ~= 0 then
    queue.count(q, 'limited', unstarted)
    tenants.count(q, tenant, 'limited', unstarted)
    if lanes.is_sending(entry) then
      queue.count(q, 'sending', unstarted)
      tenants.count(q, tenant, 'sending', unstarted)
    end
  end
end

-- A record whose tasks have all ended expires with the last of their results.
local function store(q, entry, is_unended)
  local key = entries.key(q, entry.name)
  if is_unended then
    call('SET', key, entries.encode(entry))
    if entry.new_columns then
      for column, values in pairs(entry.new_columns) do
        call('HSET', q.prefix .. 'columns:' .. entry.name, column, values)
      end
    end
    return
  end
  entry.cache_keys = nil
  local expires = entry.keep_until or 0
  for index = 1, #entry.ranges do
    expires = math.max(expires, entry.ranges[index].expires or 0)
  end
  if expires > q.now then
    call('SET', key, entries.encode(entry), 'PXAT', queue.integer(expires))
  else
    call('DEL', key)
  end
  if entry.columns then
    call('UNLINK', q.prefix .. 'columns:' .. entry.name)
  end
end

local DELAYED = { delayed = true }

local function commit_entry(q, entry)
  local before, is_unended = entry.before, entries.has(entry, UNENDED)
  apply(q, BY_LANE.identify, BY_LANE.remove, before, entry)
  update(q, BY_AGE, entry)
  update(q, BY_WORKER, entry)
  apply(q, stored_id, delete_inputs, before, entry)
  if entries.has(before, DELAYED) or entries.has(entry, DELAYED) then
    update_delays(q, entry)
  end
  if entry.deadline then
    update_deadline(q, entry)
  end
  if entry.route.job and is_unended ~= entries.has(before, UNENDED) then
    call(is_unended and 'SADD' or 'SREM', q.prefix .. 'job:' .. entry.route.job .. ':open', entry.name)
  end
  update_totals(q, entry)
  store(q, entry, is_unended)
end

-- All members join their lanes before any leaves, so that a tenant keeps its turn if it still has a backlog.
function indexes.commit(q)
  local changed = q.changed_entries
  for index = 1, #changed do
    local entry = changed[index]
    entries.join_ranges(entry)
    apply(q, BY_LANE.identify, BY_LANE.add, entry, entry.before)
  end
  for index = 1, #changed do
    commit_entry(q, changed[index])
  end
end

return indexes
