#!lua flags=allow-oom
-- Do a page of upkeep, which is the work that any worker does for the whole queue. For example, it
-- returns a dead worker's tasks, ends delays, and expires tasks that are past their deadline.
--
-- The reply has:
--   1. the ms until more upkeep is due, or -1;
--   2. 1 if there may be results to deliver to other queues;
--   3. the name of a worker that was found dead, if any;
--   4. how many of that worker's tasks were returned.
local entries = require('lib/entries')
local lanes = require('lib/scheduling/lanes')
local queue = require('lib/queue')
local script = require('lib/script')
local workers = require('lib/workers')

local call = redis.call

local PAGE = '128'

-- Any of a dead worker's tasks may have killed it. After one such death a task runs in a batch of its
-- own. After two it is on trial: a worker takes one such task at a time and starts it at once, and
-- only a death then costs the task an attempt.
local function blame(q, entry, range)
  if range.suspicion == workers.ON_TRIAL then
    range.attempts = (range.attempts or 0) + 1
  end
  if range.suspicion == workers.ON_TRIAL and range.attempts >= q.limits.max_attempts then
    local message = 'the whole worker died each time that it ran this task'
    local failure = require('lib/results/routes').failure('error', 'crashed', message, 'attempts', queue.integer(range.attempts))
    return require('lib/results/dead_letters').finish(q, entry, range, failure)
  end
  workers.add_suspicion(range)
  workers.requeue(q, entry, range)
end

-- The worker whose lease ends first, and the time from which it counts as dead.
local function next_to_die(q)
  local worker, lease_end = queue.first_of(q.prefix .. 'leases')
  return worker, worker and math.max(lease_end, tonumber(call('HGET', q.state, 'calm_at')) or 0)
end

-- A task whose delay is over gets new tickets, and so joins the back of its lane.
local function end_delays(q)
  local function is_due(range)
    return range.state == 'delayed' and range.since <= q.now
  end
  for _, address in ipairs(queue.due_in(q, q.prefix .. 'delayed', '1024')) do
    local entry = entries.load(q, string.match(address, '^(.*)%.'))
    local due = entry and entries.select_all(q, entry, is_due) or {}
    for _, range in ipairs(due) do
      range.state, range.ticket = 'waiting', queue.take_tickets(q, range.first + range.count - range.from)
    end
    if q.limits.cache_ttl_ms then
      require('lib/results/cache').consult(q, entry, due)
    end
    if not entry then
      call('ZREM', q.prefix .. 'delayed', address)
    elseif queue.page_is_full(q) then
      break
    end
  end
end

-- Returns whether the timer has done all its work.
local function ring(q, kind, name)
  if kind == 'deadline' then
    local entry = entries.load(q, name)
    if entry then
      require('lib/results/results').expire_if_late(q, entry)
    end
    return true
  elseif kind == 'sharing' then
    return require('lib/results/cache').review(q, name)
  elseif kind == 'account' then
    return require('lib/scheduling/accounts').expire(q, name)
  end
  local job_rows, job = require('lib/jobs/job_rows'), require('lib/jobs/jobs').read(q, name)
  if job and job.state == 'running' then
    job_rows.feed(q, name)
    return not queue.page_is_full(q)
  end
  return job_rows.cancel(q, name)
end

local function ring_timers(q)
  for _, timer in ipairs(queue.due_in(q, q.prefix .. 'timers', PAGE)) do
    if queue.page_is_full(q) then
      break
    elseif ring(q, string.match(timer, '^(%S+) (.*)$')) then
      call('ZREM', q.prefix .. 'timers', timer)
    end
  end
end

-- Give the lanes that were throttled their turns again, have the jobs that were paused looked at, and
-- forget the buckets that are full.
local function unthrottle(q)
  local due = queue.due_in(q, q.prefix .. 'throttled', PAGE)
  for _, member in ipairs(due) do
    local scope, level, tenant = lanes.read_throttled(member)
    if scope and call('EXISTS', lanes.key(q, scope, level, tenant)) == 1 then
      lanes.join_turns(q, scope, level, tenant)
    elseif string.find(member, '^job ') then
      call('ZADD', q.prefix .. 'timers', queue.integer(q.now), member)
    end
    queue.signal(q, 'work')
  end
  queue.bulk('ZREM', q.prefix .. 'throttled', due)
  local buckets = q.prefix .. 'buckets'
  queue.bulk('ZREM', buckets, call('ZRANGE', buckets, '-inf', queue.integer(q.now_us), 'BYSCORE', 'LIMIT', '0', '2000'))
end

local function unpin_lane(q, scope, level, tenant)
  local key = lanes.key(q, scope, level, tenant)
  local members = call('ZRANGE', key, '0', PAGE)
  if not members[1] then -- Redis has lost the lane, or its tasks.
    call('ZREM', lanes.turns_key(q, scope, level), tenant)
  end
  for _, member in ipairs(members) do
    local entry = lanes.range_of(q, member)
    if entry then
      entries.touch(q, entry)
      entry.instance = nil
    else
      call('ZREM', key, member)
    end
  end
end

-- Share the tasks that are pinned to an instance that is gone or down, and forget the scopes that have
-- no tenant in their turns. Returns whether there may be more to do.
local function tidy_scopes(q)
  local has_more = false
  for scope in pairs(q.scopes) do
    local instance, is_used = lanes.read_scope(scope), false
    local is_gone = instance ~= '' and (require('lib/instances').up_since(q, instance) or 0) == 0
    for level = 0, 2 do
      for _, tenant in ipairs(call('ZRANGE', lanes.turns_key(q, scope, level), '0', is_gone and PAGE or '0')) do
        is_used, has_more = true, has_more or is_gone
        if is_gone and not queue.page_is_full(q) then
          unpin_lane(q, scope, level, tenant)
        end
      end
    end
    if not is_used then
      q.scopes[scope] = nil
      queue.set(q, 'scopes', cmsgpack.pack(q.scopes))
    end
  end
  return has_more
end

local function ms_until_due(q)
  local due = select(2, next_to_die(q)) or math.huge
  for _, name in ipairs({ 'delayed', 'timers', 'throttled' }) do
    due = math.min(due, select(2, queue.first_of(q.prefix .. name)) or math.huge)
  end
  return due < math.huge and math.max(0, due - q.now) or -1
end

return script.run(KEYS, ARGV, function(q)
  local dead, dead_at = next_to_die(q)
  local reclaimed = dead and dead_at <= q.now and workers.remove(q, dead, blame)
  local has_more = tidy_scopes(q)
  unthrottle(q)
  ring_timers(q)
  if q.totals.delayed > 0 then
    end_delays(q)
  end
  if q.totals.cache_bytes > 0 and not queue.page_is_full(q) then
    has_more = require('lib/results/cache_store').trim(q) or has_more
  end
  if call('EXISTS', q.prefix .. 'jobs') == 1 then
    require('lib/jobs/jobs').remove_expired(q)
  end
  if call('EXISTS', q.prefix .. 'dead_letters:by_age') == 1 then
    has_more = require('lib/results/dead_letters').trim(q) or has_more
  end
  return function()
    local has_routes = call('EXISTS', q.prefix .. 'outboxes', q.prefix .. 'neighbours') > 0
    return { has_more and 0 or ms_until_due(q), has_routes and 1 or 0, reclaimed and dead or '', reclaimed or 0 }
  end
end)
