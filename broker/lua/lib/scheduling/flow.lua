-- How fast tasks arrive in a queue, and how fast its workers complete them.
--
-- Heartbeats keep a sample of the queue's totals for each of the last seconds, so a task pays
-- nothing for this.
local lanes = require('lib/scheduling/lanes')
local queue = require('lib/queue')

local flow = {}

local call = redis.call

-- A sample has its time, the tasks that had arrived and been completed by then, and whether any ran.
-- Then come the device seconds that had been charged, the tasks that had failed, and the fair order's clock
-- for each priority.
local AT, ARRIVED, DONE, BUSY, SPENT, FAILED, CLOCKS = 1, 2, 3, 4, 5, 6, 7
-- Heartbeats come about a second apart, and some a little sooner.
local EVERY_MS, SHORT_MS, LONG_MS = 900, 5000, 10500
-- With completions in fewer seconds than this, the short window says too little.
local ENOUGH_STEPS = 5

-- The recent samples, oldest first.
local function read_samples(q)
  local stored, samples = call('HGET', q.state, 'flow'), {}
  for _, sample in ipairs(stored and cmsgpack.unpack(stored) or {}) do
    samples[#samples + 1] = sample[AT] <= q.now and q.now - sample[AT] <= LONG_MS and sample or nil
  end
  return samples
end

-- Tasks that are cancelled, or that expire in Redis, are no completions. Those that the cache answers
-- are neither these nor arrivals, since they are no work for an instance.
local function completed(q)
  return q.totals.ended - q.totals.dropped - q.totals.cached
end

local function failed(q)
  return tonumber(call('HGET', q.state, 'failed')) or 0
end

-- The tasks that have not started, wherever they wait.
function flow.unstarted(q)
  local totals = q.totals
  return call('XLEN', q.prefix .. 'tasks') + totals.waiting + totals.deferred + totals.held + totals.delayed + totals.sharing + totals.unfed
end

-- Take a sample if one is due.
function flow.sample(q)
  local samples, running = read_samples(q), q.totals.running
  if not samples[1] or q.now - samples[#samples][AT] >= EVERY_MS then
    samples[#samples + 1] = {
      q.now, q.totals.ended + running + flow.unstarted(q) - q.totals.cached - q.totals.sharing,
      completed(q), running > 0, q.totals.device_us / 1e6, failed(q),
      lanes.clock(q, 0), lanes.clock(q, 1), lanes.clock(q, 2),
    }
    queue.set(q, 'flow', cmsgpack.pack(samples))
  end
end

-- How far a priority's clock has moved, and how much device time was spent, since the first sample
-- after a time. Nothing if that is too recent to tell.
function flow.progress_since(q, level, since_ms)
  for _, sample in ipairs(read_samples(q)) do
    if sample[AT] >= since_ms and q.now - sample[AT] >= 2 * EVERY_MS then
      return math.max(0, lanes.clock(q, level) - sample[CLOCKS + level]), math.max(0, q.totals.device_us / 1e6 - sample[SPENT])
    end
  end
end

local function per_second(first, last, total, more_ms)
  return math.max(0, last[total] - first[total]) * 1000 / (last[AT] - first[AT] + (more_ms or 0))
end

local function recent_rate(samples, now, total)
  local first, last = #samples, samples[#samples]
  while first > 1 and now - samples[first - 1][AT] <= SHORT_MS do
    first = first - 1
  end
  return first < #samples and per_second(samples[first], last, total) or nil
end

-- Batches end in steps. So measure from one step, or from the start of work, to the last step: that
-- leaves out an idle time before them, and the batch that runs now until it is overdue.
-- Returns the rates of completions and of device seconds.
local function completion_rates(samples, now)
  local first, from, to, steps = #samples, nil, nil, 0
  while first > 1 and (now - samples[first][AT] < SHORT_MS or steps < ENOUGH_STEPS) do
    local sample, before = samples[first], samples[first - 1]
    if sample[DONE] > before[DONE] then
      from, to, steps = sample, to or sample, steps + 1
    elseif to and sample[BUSY] and not before[BUSY] then
      from, steps = sample, steps + 1
    end
    first = first - 1
  end
  local overdue_ms = 0
  if not to or to[AT] - from[AT] < EVERY_MS then
    from, to = samples[first], samples[#samples]
  else
    overdue_ms = math.max(0, now - to[AT] - (to[AT] - from[AT]) / (steps - 1))
  end
  return per_second(from, to, DONE, overdue_ms), per_second(from, to, SPENT, overdue_ms)
end

-- The arrivals, the completions and the device seconds per second over the last 5 to 10 s. Each may be 0,
-- and is nil where it is unknown.
function flow.recent_rates(q)
  local samples = read_samples(q)
  local arrivals = recent_rate(samples, q.now, ARRIVED)
  if not queue.has_live_worker(q) then
    return nil, 0
  elseif not samples[1] or q.now - samples[1][AT] < EVERY_MS then
    return nil, nil
  end
  samples[#samples + 1] = { q.now, false, completed(q), false, q.totals.device_us / 1e6 }
  return arrivals, completion_rates(samples, q.now)
end

-- The errors per second over the last 5 s, or nil if that is unknown.
function flow.failure_rate(q)
  local samples = read_samples(q)
  if not queue.has_live_worker(q) then
    return 0
  elseif samples[1] and q.now - samples[1][AT] >= EVERY_MS then
    samples[#samples + 1] = { [AT] = q.now, [FAILED] = failed(q) }
    return recent_rate(samples, q.now, FAILED)
  end
end

return flow
