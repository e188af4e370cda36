#!lua flags=no-writes
-- Describe the work that is ahead of the task whose id is the blob. broker/estimates.py turns that into
-- an estimate of its wait. Returns an Outlook as JSON, or nil if the task has started, has ended or is
-- unknown.
local accounts = require('lib/scheduling/accounts')
local entries = require('lib/entries')
local flow = require('lib/scheduling/flow')
local ids = require('lib/ids')
local lanes = require('lib/scheduling/lanes')
local queue = require('lib/queue')
local rates = require('lib/scheduling/rates')
local samples = require('lib/scheduling/samples')
local script = require('lib/script')
local tenants = require('lib/scheduling/tenants')
local workers = require('lib/workers')

local MAX_ENTRIES = 512

local function each_held_range(q, visit)
  for _, worker in ipairs(redis.call('ZRANGE', q.prefix .. 'leases', '0', '-1')) do
    for _, name in ipairs(redis.call('SMEMBERS', q.prefix .. 'held:' .. worker)) do
      local entry = q.entries_read < MAX_ENTRIES and entries.load(q, name)
      for _, range in ipairs(entry and entry.ranges or {}) do
        if range.worker == worker then
          visit(entry.options, range)
        end
      end
    end
  end
end

-- What workers hold and have not started, for each priority, and the seconds of what they run. Of the
-- task's own priority, only lower tickets count if a worker holds it too.
local function read_held(q, task)
  local own_level = task.entry.options.level
  local ticket = task.range.worker and entries.ticket_of(task.range, task.offset) or math.huge
  local held, seen, running_s = {}, 0, 0
  for level = 0, 2 do
    held[level + 1] = { seconds = 0, size = 0, tasks = 0 }
  end
  each_held_range(q, function(options, range)
    local cost, work = accounts.cost(q, options.tenant, options.level), held[options.level + 1]
    if range.state == 'running' then
      running_s = running_s + range.count * options.size * cost
    elseif range.state == 'held' then
      local older = options.level == own_level and ticket - entries.ticket_of(range, range.first) or math.huge
      local tasks = math.max(0, math.min(range.count, older))
      work.tasks, work.size = work.tasks + tasks, work.size + tasks * options.size
      work.seconds, seen = work.seconds + tasks * options.size * cost, seen + range.count
    end
  end)
  for _, work in ipairs(q.entries_read >= MAX_ENTRIES and seen > 0 and held or {}) do
    for name, amount in pairs(work) do
      work[name] = amount * q.totals.held / seen
    end
  end
  return held, running_s
end

-- The scopes whose tasks compete with an entry's.
local function scopes_of(q, entry)
  local scopes = { '' }
  for scope in pairs(q.scopes) do
    local instance = lanes.read_scope(scope)
    scopes[#scopes + 1] = (instance == '' or instance == entry.instance) and scope or nil
  end
  return scopes
end

-- The time in ms since which a tenant has had tasks waiting at a priority.
local function waiting_since(q, scopes, level, tenant)
  local since = q.now
  for _, scope in ipairs(scopes) do
    local oldest = redis.call('ZRANGE', lanes.key(q, scope, level, tenant), '0', '0')[1]
    since = math.min(since, oldest and lanes.read_member(oldest) / 1000 or q.now)
  end
  return since
end

-- A delayed task will join the end of its lane. One that a worker holds has nothing before it there.
local function place_of(q, task)
  local entry, range, totals = task.entry, task.range, q.totals
  local level, tenant, size, scopes = entry.options.level, entry.options.tenant, entry.options.size, scopes_of(q, entry)
  local before = range.worker and '0' or range.state == 'delayed' and '~' or lanes.member(entry, range)
  local own, mates = samples.backlog(q, scopes, level, tenant, before), range.worker and 0 or task.offset - range.first
  own.tasks, own.size = own.tasks + mates, own.size + mates * size
  local turn_size = tonumber(redis.call('HGET', q.state, 'turn_size')) or q.limits.max_batch_size
  local turn = own.turn + math.floor(own.size / turn_size) * turn_size * own.cost / own.weight
  local rivals = samples.rivals(q, scopes, level, tenant, turn)
  local advance, spent_s = flow.progress_since(q, level, waiting_since(q, scopes, level, tenant))
  local admitted = totals.waiting + totals.deferred + totals.held + totals.delayed + totals.sharing
  return {
    own = own, size = size, turn = not range.worker and turn or nil, turn_size = turn_size, rivals = rivals[1] and rivals,
    advance = advance, spent_s = spent_s, others = math.max(0, admitted - tenants.total(q, tenant, 'unstarted')),
  }
end

return script.run(KEYS, ARGV, function(q, _, blobs)
  local task = ids.find(q, blobs())
  local status = task and entries.UNENDED[task.range.state] and workers.status_of(q, task.range)
  if status ~= 'waiting' and status ~= 'delayed' then
    return nil
  end
  local arrivals_per_s, done_per_s, device_per_s = flow.recent_rates(q)
  if task.range.state == 'sharing' then -- It stands where the task stands whose run it shares.
    task = require('lib/results/cache').leader_of(q, task)
    if not task or task.range.state == 'running' then
      return nil
    end
  end
  local held, running_s = read_held(q, task)
  return cjson.encode({
    arrivals_per_s = arrivals_per_s, done_per_s = done_per_s, device_per_s = device_per_s, is_served = queue.is_served(q),
    delay_s = math.max(0, task.range.since - q.now) / 1000, tokens = samples.tokens(q, rates.WHOLE_QUEUE),
    held = held, running_s = running_s, place = place_of(q, task),
  })
end)
