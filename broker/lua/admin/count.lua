#!lua flags=no-writes
-- A queue's figures at one instant. They count tasks, however many share an entry.
--
-- Returns waiting, running, deferred, delayed, dead, the oldest wait in ms, each live worker's
-- holder name and counts, the limits as they are stored, and then as JSON the time in ms, whether
-- the queue exists, whether it is paused, and those of its rates that are known.
--@include lib/flow

local pending = redis.pcall('XPENDING', LINE, GROUP)[1] or 0
local running, orphaned = call('SCARD', RUNNING), {}
for _, holder in ipairs(pending > 0 and call('ZRANGE', LEASES, '-inf', integer(now), 'BYSCORE') or {}) do
  for ticket in pairs(held_by(holder)) do
    orphaned[ticket] = true
    running = running - call('SISMEMBER', RUNNING, ticket)
  end
end

-- Packs are never in RUNNING. `busy` are the held ones in which no row waits.
local rows_running, rows_orphaned, rows_deferred, busy = 0, 0, 0, {}
for _, entry in ipairs(pending > 0 and stored[4] and call('XPENDING', LINE, GROUP, '-', '+', pending) or {}) do
  local ticket = ticket_of(entry[1])
  local pack = read_pack(ticket)
  if pack then
    local started, waiting = count_rows(pack.states, RUNS), count_rows(pack.states, WAITS)
    -- A worker of version 0.1.0 may have left a pack that nobody holds, with rows marked as running.
    if orphaned[ticket] or entry[2] == NOBODY then
      rows_orphaned, started, waiting = rows_orphaned + started, 0, waiting + started
    end
    rows_running, rows_deferred = rows_running + started, rows_deferred + waiting - 1
    busy[#busy + 1] = waiting == 0 and '(' .. entry[1] or nil
  end
end

local oldest = now
local sent = call('XRANGE', INBOX, '-', '+', 'COUNT', 1)[1]
if sent then
  oldest = math.min(oldest, tonumber(string.match(sent[1], '%d+')))
end
oldest = math.min(oldest, tonumber(call('ZRANGE', DELAYED, 0, 0, 'WITHSCORES')[2]) or now)

-- Look only between the running tasks, since reading an entry copies its input.
local bounds, from = busy, '-'
for _, ticket in ipairs(call('XLEN', LINE) > running and call('SMEMBERS', RUNNING) or {}) do
  bounds[#bounds + 1] = not orphaned[ticket] and '(' .. ticket .. '-0' or nil
end
table.sort(bounds)
bounds[#bounds + 1] = call('XLEN', LINE) > running and '+' or nil
for _, bound in ipairs(bounds) do
  local entry = call('XRANGE', LINE, from, bound, 'COUNT', 1)[1]
  if entry then
    oldest = math.min(oldest, task_of(entry).terms[SINCE])
    break
  end
  from = bound
end

-- The last worker may have left results that are not yet stored with their job, or that are for
-- another queue, whose workers have not come for them. They count, so that an autoscaler starts one.
local OVERDUE_MS = 5000
local workers, left_behind = live_workers(), 0
if #workers == 0 then
  left_behind = call('XLEN', prefix .. 'results:{open}jobs')
    + call('ZCOUNT', prefix .. 'deliveries', '-inf', integer(now - OVERDUE_MS))
end

local arrivals_per_s, done_per_s = recent_rates()
local delayed = call('ZCOUNT', DELAYED, '(' .. integer(now), '+inf')
return {
  call('XLEN', INBOX) + call('XLEN', LINE) + call('XLEN', PARKED) - running - delayed
    + packed_surplus() + rows_orphaned + (call('HGET', STATE, 'unfed_rows') or 0) + left_behind,
  running + rows_running, math.max(0, pending - running + rows_deferred), delayed, call('XLEN', DEAD), now - oldest,
  workers, stored[2] or DEFAULT_LIMITS,
  cjson.encode({
    now_ms = now, exists = call('EXISTS', STATE, INBOX) > 0, paused = is_paused and true,
    arrivals_per_s = arrivals_per_s, done_per_s = done_per_s,
  }),
}
