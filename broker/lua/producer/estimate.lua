#!lua flags=no-writes
-- Tell what stands between the task whose id is the blob and its start. broker/estimates.py makes the
-- estimate of it. Returns an Outlook as JSON, or nil if the task has started, has ended or is unknown.
local entries = require('lib/entries')
local flow = require('lib/flow')
local ids = require('lib/ids')
local lanes = require('lib/lanes')
local queue = require('lib/queue')
local rates = require('lib/rates')
local samples = require('lib/samples')
local script = require('lib/script')
local tenants = require('lib/tenants')
local workers = require('lib/workers')

-- The tasks with lower tickets that workers hold and have not started.
local function count_held_before(q, ticket)
  local count = 0
  for _, worker in ipairs(redis.call('ZRANGE', q.prefix .. 'leases', '0', '-1')) do
    for _, name in ipairs(redis.call('SMEMBERS', q.prefix .. 'held:' .. worker)) do
      local entry = q.entries_read < 1024 and entries.load(q, name)
      for _, range in ipairs(entry and entry.ranges or {}) do
        if range.state == 'held' and range.worker == worker then
          count = count + math.max(0, math.min(range.count, ticket - entries.ticket_of(range, range.first)))
        end
      end
    end
  end
  return count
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

-- A delayed task will join the end of its lane.
local function place_of(q, task)
  local entry, range, totals = task.entry, task.range, q.totals
  local level, tenant, size, scopes = entry.options.level, entry.options.tenant, entry.options.size, scopes_of(q, entry)
  local own = samples.backlog(q, scopes, level, tenant, range.state == 'delayed' and '~' or lanes.member(entry, range))
  own.tasks, own.size = own.tasks + task.offset - range.first, own.size + (task.offset - range.first) * size
  local first_size = own.tasks > 0 and own.size / own.tasks or size
  local turn = (own.turn or first_size / own.weight) + (own.size + size - first_size) / own.weight
  local rivals = samples.rivals(q, scopes, level, tenant, turn)
  local advance, done = flow.progress_since(q, level, waiting_since(q, scopes, level, tenant))
  local admitted = totals.waiting + totals.deferred + totals.held + totals.delayed
  return {
    own = own, size = size, turn = turn, rivals = rivals[1] and rivals, advance = advance, done = done,
    others = math.max(0, admitted - tenants.total(q, tenant, 'unstarted')),
  }
end

return script.run(KEYS, ARGV, function(q, _, blobs)
  local task = ids.find(q, blobs())
  local status = task and entries.UNENDED[task.range.state] and workers.status_of(q, task.range)
  if status ~= 'waiting' and status ~= 'delayed' then
    return nil
  end
  local range, arrivals_per_s, done_per_s = task.range, flow.recent_rates(q)
  return cjson.encode({
    arrivals_per_s = arrivals_per_s, done_per_s = done_per_s, is_served = queue.is_served(q),
    delay_s = math.max(0, range.since - q.now) / 1000, tokens = samples.tokens(q, rates.WHOLE_QUEUE),
    held = range.worker and count_held_before(q, entries.ticket_of(range, task.offset)) or q.totals.held,
    place = not range.worker and place_of(q, task) or nil,
  })
end)
