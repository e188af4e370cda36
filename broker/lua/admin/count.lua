#!lua flags=no-writes
-- A queue's figures at one instant, in users' words: `Figures` in broker/admin/figures.py explains each.
-- So `waiting`, `deferred` and `held` here are not the totals of the states with those names.
--
-- Returns them as JSON, each live worker's name and counts, and the limits as they are stored.
local constants = require('constants')
local dead_letters = require('lib/results/dead_letters')
local entries = require('lib/entries')
local flow = require('lib/scheduling/flow')
local indexes = require('lib/indexes')
local queue = require('lib/queue')
local script = require('lib/script')
local workers = require('lib/workers')

local call = redis.call

-- Results for another queue that no worker has come for in this time count as waiting, so that an
-- autoscaler starts one.
local OVERDUE_MS = 5000

-- What dead workers had started waits again. Returns how many those tasks are, and since when.
local function orphans(q)
  local count, oldest = 0, q.now
  for _, worker in ipairs(q.totals.running > 0 and queue.due_in(q, q.prefix .. 'leases', '-1') or {}) do
    for _, name in ipairs(call('SMEMBERS', q.prefix .. 'held:' .. worker)) do
      local entry = entries.load(q, name)
      for _, range in ipairs(entry and entry.ranges or {}) do
        if range.state == 'running' and range.worker == worker then
          count, oldest = count + range.count, math.min(oldest, range.since)
        end
      end
    end
  end
  return count, oldest
end

-- The rows of jobs that wait for a budget count as delayed, so that an autoscaler starts no worker for them.
local function paused_rows(q)
  local stored = call('HMGET', q.state, 'paused_rows', 'rows_paused_until')
  return q.now < (tonumber(stored[2]) or 0) and tonumber(stored[1]) or 0
end

local function oldest_waiting(q)
  local sent = call('XRANGE', q.prefix .. 'tasks', '-', '+', 'COUNT', '1')[1]
  local member = queue.first_of(q.prefix .. 'by_age:waiting')
  local _, due = queue.first_of(q.prefix .. 'delayed')
  local sent_ms = sent and tonumber(string.match(sent[1], '%d+'))
  return math.min(sent_ms or q.now, member and indexes.read_age_member(member) or q.now, due or q.now)
end

return script.run(KEYS, ARGV, function(q)
  local totals, live = q.totals, workers.live_with(q, 'counts')
  local orphaned, orphaned_since = orphans(q)
  local delayed = call('ZCOUNT', q.prefix .. 'delayed', '(' .. queue.integer(q.now), '+inf') + paused_rows(q)
  local overdue = not live[1] and call('ZCOUNT', q.prefix .. 'outboxes', '-inf', queue.integer(q.now - OVERDUE_MS)) or 0
  local arrivals_per_s, done_per_s = flow.recent_rates(q)
  local figures = {
    waiting = flow.unstarted(q) - delayed + orphaned + overdue, running = totals.running - orphaned,
    deferred = totals.held + totals.deferred + orphaned, delayed = delayed, held = totals.outbox,
    dead_letters = dead_letters.figures(q), oldest_wait_ms = q.now - math.min(orphaned_since, oldest_waiting(q)),
    now_ms = q.now, exists = call('EXISTS', q.state, q.prefix .. 'tasks') > 0, paused = q.is_paused or false,
    sharing = totals.sharing, cache_hits = totals.cached, cache_bytes = totals.cache_bytes,
    arrivals_per_s = arrivals_per_s, done_per_s = done_per_s, failed_per_s = flow.failure_rate(q),
  }
  return { cjson.encode(figures), live, q.stored_limits or constants.DEFAULT_LIMITS }
end)
