-- What one pull has room for, and taking tasks from a lane.
--
-- A pull has its `worker`; the `room` that this has in all, and `rooms` by instance, with '' for shared
-- tasks; the `spare` room that each priority has whatever the others hold; the `scopes` that it may take
-- from; and the `batch` that it is forming. `taken` lists what it has taken. `stopped` says why it ends
-- though it has room: 'capped', 'trial' or 'throttled'.
local backlogs = require('lib/scheduling/backlogs')
local entries = require('lib/entries')
local lanes = require('lib/scheduling/lanes')
local queue = require('lib/queue')
local workers = require('lib/workers')

local taking = {}

-- A tenant that has too many bytes in outboxes is looked at again after this.
local HELD_BACK_MS = 100

-- Note the scopes that the pull may take from, and the instance of each.
function taking.find_scopes(q, pull)
  pull.scopes, pull.instances, pull.sending_scopes = { '' }, { [''] = '' }, {}
  for scope in pairs(q.scopes) do
    local instance, is_sending = lanes.read_scope(scope)
    if pull.rooms[instance] then
      pull.scopes[#pull.scopes + 1], pull.instances[scope] = scope, instance
      pull.sending_scopes[#pull.sending_scopes + 1] = is_sending and scope or nil
    end
  end
end

function taking.has_room(pull, level)
  return pull.room > 0 or pull.spare[level] > 0
end

-- How many tasks of a member the rate limits allow. If none, the pull or the tenant is throttled.
local function allowed_by_rates(q, pull, tenant, size)
  local rates = require('lib/scheduling/rates')
  local own, own_wait_ms = rates.allowance(q, pull.reserved, rates.of_tenant(tenant), size)
  local whole, whole_wait_ms = rates.allowance(q, pull.reserved, rates.WHOLE_QUEUE, size)
  if own == 0 then
    for level = 0, 2 do
      backlogs.throttle(q, pull, pull.scopes, level, tenant, own_wait_ms)
    end
  elseif whole == 0 then
    pull.stopped = 'throttled'
    queue.schedule(q, q.prefix .. 'throttled', { rates.WHOLE_QUEUE }, q.now + whole_wait_ms)
  end
  return math.min(own, whole)
end

local function is_held_back(q, pull, backlog, member)
  if member.scope ~= pull.instances[member.scope] and require('lib/results/outboxes').is_over_bound(q, backlog.tenant, backlog.level) then
    backlogs.throttle(q, pull, pull.sending_scopes, backlog.level, backlog.tenant, HELD_BACK_MS)
    return true
  end
end

-- Neighbours that are taken one after the other reach the worker as one range.
local function record(pull, member, entry, range)
  local last = pull.taken[#pull.taken]
  if last and last.member == member then
    last.count = last.count + range.count
  else
    pull.taken[#pull.taken + 1] = { member = member, entry = entry, range = range, first = range.first, count = range.count }
  end
end

local function add_to_batch(pull, backlog, member, cost)
  if pull.batch.space <= 0 then
    pull.batch = { key = member.key, space = pull.batch_size, tenants = {}, level = 0, is_shared = true }
  end
  local batch = pull.batch
  batch.space, batch.level, batch.is_shared = batch.space - cost, backlog.level, pull.instances[member.scope] == ''
  batch.tenants[backlog.tenant], batch.last_tenant = backlog.level, backlog.tenant
end

-- A job's next entry joins the lane as soon as the last one has gone, so that this pull can go on with it.
local function feed_job(q, backlog, entry)
  local fed = require('lib/jobs/job_rows').feed(q, entry.route.job)
  for _, range in ipairs(fed and fed.admitted or {}) do
    backlogs.add(backlog, lanes.scope_of(fed.entry), lanes.member(fed.entry, range))
  end
end

-- The range that a member stands for. A member whose tasks Redis has lost is dropped.
function taking.range_of(q, backlog, member)
  local entry, range = lanes.range_ending_at(q, member.name, member.last)
  if entry and not entries.stored_inputs(q, range) then
    entries.touch(q, entry)
    local lost = require('lib/results/routes').failure('error', 'crashed', "Redis has lost the task's input")
    require('lib/results/results').finish(q, entry, range, lost)
  elseif entry then
    return entry, range
  else
    redis.call('ZREM', lanes.key(q, member.scope, backlog.level, backlog.tenant), member.text)
  end
  member.taken = true
end

-- Take up to `count` tasks from the front of a member, but no more than complete the batch.
-- Returns how many were taken.
function taking.take(q, pull, backlog, member, count)
  if is_held_back(q, pull, backlog, member) then
    return 0
  end
  count = pull.reserved and math.min(count, allowed_by_rates(q, pull, backlog.tenant, member.size)) or count
  local entry, range
  if count > 0 then
    entry, range = taking.range_of(q, backlog, member)
  end
  if not entry then
    return 0
  end
  -- A suspect runs alone, so it uses a whole batch. One on trial must be all that its worker gets.
  local cost = range.suspicion and math.max(member.size, pull.batch_size) or member.size
  if range.suspicion == workers.ON_TRIAL then
    pull.stopped = 'trial'
    if not pull.may_try or pull.taken[1] then
      return 0
    end
  end
  count = math.min(count, range.count, math.ceil((pull.batch.space > 0 and pull.batch.space or pull.batch_size) / cost))
  member.taken = count == range.count

  range = entries.select(q, entry, range.first, count, entries.IN_LANE)[1]
  range.state, range.worker = 'held', pull.worker
  record(pull, member, entry, range)
  add_to_batch(pull, backlog, member, count * cost)
  local instance = pull.instances[member.scope]
  pull.room, pull.rooms[instance] = pull.room - count * cost, pull.rooms[instance] - count * cost
  pull.spare[backlog.level] = pull.spare[backlog.level] - count * cost
  pull.took_shared = pull.took_shared or instance == ''
  if pull.reserved then
    require('lib/scheduling/rates').reserve(q, pull.reserved, backlog.tenant, count * member.size)
  end
  if member.taken and entry.route.job then
    feed_job(q, backlog, entry)
  end
  if member.taken and queue.page_is_full(q) then
    pull.stopped = pull.stopped or 'capped'
  end
  return count
end

return taking
