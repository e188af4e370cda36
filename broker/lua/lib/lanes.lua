-- The order of waiting tasks. Their bodies lie in the line stream; lanes index them.
--
-- A lane holds the tickets of one tenant and priority, in one scope: shared (''), or an
-- instance's. Its members are "ticket:size:KiB"; tickets are equally long, so they sort as
-- text. A row that has left its pack is "place:size:KiB:ticket". A scope and priority has a set of
-- the tenants with a lane, scored by the virtual time at which each is served next. An empty lane
-- leaves no key and no score.
--@include lib/pack_store

local UP_SINCE = prefix .. 'instances:since'
local lane_key, tenants_key, read_member, weight_of, clock_of, scope_of, forget_instance, join_turns, join_lane
local schedule, enqueue, next_ticket, place, reissue, dequeue, stop_running, give_back
--@private

-- Joining a number to a string would go through printf, which shows in a pull over many tenants.
local LANES = { [0] = 'lane:0:', 'lane:1:', 'lane:2:' }
function lane_key(scope, level, tenant)
  return prefix .. LANES[level] .. scope .. ' ' .. tenant
end

function tenants_key(scope, level)
  return prefix .. 'tenants:' .. string.char(48 + level) .. ':' .. scope
end

local suffix, suffix_size, suffix_kib
local function member_of(ticket, terms, input_bytes)
  local size, kib = terms[SIZE], input_bytes < 1024 and 0 or math.floor(input_bytes / 1024)
  if size ~= suffix_size or kib ~= suffix_kib then
    suffix, suffix_size, suffix_kib = string.format(':%d:%d', size, kib), size, kib
  end
  return terms[PLACE] and terms[PLACE] .. suffix .. ':' .. ticket or ticket .. suffix
end

-- Returns a member's ticket, size and KiB.
local last_suffix, last_size, last_kib, last_own
function read_member(member)
  local tail = string.sub(member, 17)
  if tail ~= last_suffix then
    local size, kib, own = string.match(tail, '^:(%d+):(%d+):?(%d*)')
    last_suffix, last_size, last_kib, last_own = tail, tonumber(size), tonumber(kib), own ~= '' and own
  end
  return last_own or string.sub(member, 1, 16), last_size, last_kib
end

function weight_of(tenant)
  return limits.weighted and tonumber(call('HGET', prefix .. 'weights', tenant)) or 1
end

function clock_of(level)
  return tonumber(call('HGET', STATE, 'clock:' .. level)) or 0
end

-- Tasks aimed at an instance that is gone or down belong to the shared scope. They stay there if
-- an instance of that name comes up again, which their ticket tells, if it is given.
function scope_of(instance, ticket)
  if instance == '' or instance == PACKED then
    return instance
  end
  local holder = call('HGET', INSTANCES, instance)
  local is_up = holder and string.sub(holder, 1, 3) == 'up '
  return is_up and (not ticket or tonumber(ticket) > (tonumber(call('HGET', UP_SINCE, instance)) or 0)) and instance or ''
end

function forget_instance(instance)
  call('HDEL', INSTANCES, instance)
  call('HDEL', UP_SINCE, instance)
end

-- A tenant joins at the clock, so idle time earns nothing. Tasks that return are `paid`: the tenant
-- was charged virtual time when they were pulled, so it goes to the front.
function join_turns(scope, level, tenant, oldest, paid)
  local tenants = tenants_key(scope, level)
  if paid then
    call('ZADD', tenants, 'LT', clock_of(level), tenant)
  else
    local size = string.match(oldest, ':(%d+):')
    local lateness = call('ZCARD', tenants) * 1e-9 -- Among equals, arrival decides, not the name.
    call('ZADD', tenants, clock_of(level) + (size + lateness) / weight_of(tenant), tenant)
  end
  signal('work')
  if scope ~= '' then
    call('SADD', AIMED, scope)
  end
end

-- `members` is as ZADD takes it: '0' before each member, the oldest first.
function join_lane(scope, level, tenant, members, paid)
  local key = lane_key(scope, level, tenant)
  local fresh = call('EXISTS', key) == 0
  bulk('ZADD', key, members)
  if fresh or paid then
    join_turns(scope, level, tenant, members[2], paid)
  end
end

-- Put a member in a set that upkeep works through by time.
function schedule(key, member, due)
  local first = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
  if not first or due < tonumber(first) then
    signal('chores')
  end
  call('ZADD', key, integer(due), member)
end

local joining, joined_in_order = {}, {}
local function write_lanes()
  for _, lane in ipairs(joined_in_order) do
    local terms = lane.terms
    join_lane(scope_of(terms[INSTANCE], lane.ticket), terms[PRIORITY], terms[TENANT], lane.members, lane.paid)
  end
end

-- Have commit put a task of the line in its lane. Tasks that share a table of terms join together.
function enqueue(ticket, terms, input_bytes, paid)
  local lane = joining[terms]
  if not lane then
    lane = { terms = terms, ticket = ticket, paid = paid, members = {}, count = 0 }
    joining[terms], joined_in_order[#joined_in_order + 1] = lane, lane
    writers.lanes = write_lanes
  end
  local members, count = lane.members, lane.count + 2
  members[count - 1], members[count], lane.count = '0', member_of(ticket, terms, input_bytes), count
  if terms[EXPIRES] > 0 then
    schedule(EXPIRIES, ticket, terms[EXPIRES])
  end
  if terms[BATCH_KEY] ~= '' then
    call('HSET', BATCH_KEYS, ticket, string.sub(redis.sha1hex(terms[BATCH_KEY]), 1, 12))
  end
end

local last_ticket
local function write_ticket()
  call('HSET', STATE, 'ticket', integer(last_ticket))
end

-- Tickets count microseconds, so that none is given twice even if Redis loses its data.
-- A pack takes one for each row, and is known by the first.
function next_ticket(count)
  if not last_ticket then
    last_ticket, writers.ticket = math.max(tonumber(stored[3]) or 0, now_us), write_ticket
  end
  local ticket = last_ticket + 1
  last_ticket = last_ticket + (count or 1)
  return string.format('%d', ticket)
end

-- Place a task: in the line, or parked if its terms say that it starts later.
function place(ticket, terms, body, input_bytes)
  local later = terms[SINCE] > now
  write_task(later and PARKED or LINE, ticket, body)
  if not later then
    return enqueue(ticket, terms, input_bytes)
  end
  schedule(DELAYED, ticket, terms[SINCE])
  if terms[EXPIRES] > 0 then
    schedule(EXPIRIES, ticket, terms[EXPIRES])
  end
end

-- Place a task again under a new ticket. The caller deletes the old entry.
function reissue(task)
  local ticket, record = next_ticket(), read_record(task.id)
  forget_place(task)
  place(ticket, task.terms, task.body, task.input_bytes)
  if record and record.ticket then
    record.ticket = ticket
    update_record(task.id, record)
  end
  local attempts, suspicion = read_marks(task.ticket)
  if attempts + suspicion > 0 then
    write_marks(ticket, attempts, suspicion)
    call('HDEL', MARKS, task.ticket)
  end
  call('ZREM', EXPIRIES, task.ticket)
  call('HDEL', BATCH_KEYS, task.ticket)
end

-- Take a task out of its lane, or off the delayed list. False if a worker holds it.
function dequeue(task)
  if call('ZREM', DELAYED, task.ticket) == 1 then
    return true
  end
  local level, tenant = task.terms[PRIORITY], task.terms[TENANT]
  for _, scope in ipairs({ task.terms[INSTANCE], '' }) do
    local key = lane_key(scope, level, tenant)
    local member = member_of(task.ticket, task.terms, task.input_bytes)
    -- A worker of version 0.1.0 may have left a row under its ticket, and not its place.
    if call('ZREM', key, member, task.ticket .. string.match(member, ':%d+:%d+')) > 0 then
      if call('EXISTS', key) == 0 then
        call('ZREM', tenants_key(scope, level), tenant)
      end
      return true
    end
  end
  return false
end

-- Count a task, or the rows of a pack, as unstarted again.
function stop_running(task)
  local pack = task.terms[ROWS] and read_pack(task.ticket)
  if pack then
    set_states(pack, 0, (string.gsub(pack.states, RUNS, WAITS)))
  elseif call('SREM', RUNNING, task.ticket) == 1 then
    count_unstarted(task.terms[TENANT], 1)
  end
end

-- Return a held task to its place. It stays pending under its own id, held by nobody.
function give_back(task)
  stop_running(task)
  call('XCLAIM', LINE, GROUP, NOBODY, 0, task.ticket, 'JUSTID')
  enqueue(task.ticket, task.terms, task.input_bytes, true)
end
