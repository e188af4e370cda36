-- How fast tasks arrive in a queue, and how fast its workers complete them. A row counts as a task.
--
-- Heartbeats keep a sample of the queue's totals for each of the last seconds, so a task pays
-- nothing for this.
--@include lib/lanes

local sample_flow, recent_rates, progress_since
--@private

-- A sample has its time, the tasks that had arrived and been completed by then, and whether any ran.
-- Last come the clocks of the fair order, one for each priority.
local AT, ARRIVED, DONE, BUSY, CLOCKS = 1, 2, 3, 4, 5
-- Heartbeats come about a second apart, and some a little sooner.
local EVERY_MS, SHORT_MS, LONG_MS = 900, 5000, 10500
-- With completions in fewer seconds than this, the short window says too little.
local ENOUGH_STEPS = 5

-- Returns the recent samples, oldest first, and the counts of all tasks that have ended, of those
-- that workers completed, and of the cancelled and expired ones that are still in the tally.
local function read_flow()
  local state = call('HMGET', STATE, 'flow', 'ended', 'dropped')
  local tally = call('HMGET', prefix .. 'tally', 'cancelled', 'expired')
  local samples, ended, tallied = {}, tonumber(state[2]) or 0, (tally[1] or 0) + (tally[2] or 0)
  for _, sample in ipairs(state[1] and cmsgpack.unpack(state[1]) or {}) do
    samples[#samples + 1] = sample[AT] <= now and now - sample[AT] <= LONG_MS and sample or nil
  end
  return samples, ended, ended - (state[3] or 0) - tallied, tallied
end

local function count_running_rows()
  local rows = 0
  for _, entry in ipairs(call('HLEN', PACKS) > 0 and call('XPENDING', LINE, GROUP, '-', '+', '1000000000') or {}) do
    local pack = read_pack(ticket_of(entry[1]))
    rows = rows + (pack and count_rows(pack.states, RUNS) or 0)
  end
  return rows
end

-- Take a sample if one is due. The caller has committed its writes, and empties the tally next.
function sample_flow()
  local samples, ended, done, tallied = read_flow()
  if tallied > 0 then
    call('HINCRBY', STATE, 'dropped', integer(tallied))
  end
  if not samples[1] or now - samples[#samples][AT] >= EVERY_MS then
    local running_rows = count_running_rows()
    local rows = (call('HGET', STATE, 'packed_rows') or 0) + running_rows - call('HLEN', PACKS)
    local present = call('XLEN', INBOX) + call('XLEN', LINE) + call('XLEN', PARKED) + rows
      + (call('HGET', STATE, 'unfed_rows') or 0)
    samples[#samples + 1] = {
      now, ended + present, done, running_rows + call('SCARD', RUNNING) > 0, clock_of(0), clock_of(1), clock_of(2),
    }
    call('HSET', STATE, 'flow', cmsgpack.pack(samples))
  end
end

-- How far a priority's clock has moved, and how many tasks were completed, since the first sample
-- after a time. Nothing if that is too recent to tell.
function progress_since(level, since_ms)
  local samples, _, done = read_flow()
  for _, sample in ipairs(samples) do
    if sample[AT] >= since_ms and now - sample[AT] >= 2 * EVERY_MS then
      return math.max(0, clock_of(level) - sample[CLOCKS + level]), math.max(0, done - sample[DONE])
    end
  end
end

local function per_second(first, last, total, more_ms)
  return math.max(0, last[total] - first[total]) * 1000 / (last[AT] - first[AT] + (more_ms or 0))
end

local function arrival_rate(samples)
  local first, last = #samples, samples[#samples]
  while first > 1 and now - samples[first - 1][AT] <= SHORT_MS do
    first = first - 1
  end
  return first < #samples and per_second(samples[first], last, ARRIVED) or nil
end

-- Batches end in steps. So measure from one step, or from the start of work, to the last step: that
-- leaves out an idle time before them, and the batch that runs now until it is overdue.
local function completion_rate(samples)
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
  if not to or to[AT] - from[AT] < EVERY_MS then
    return per_second(samples[first], samples[#samples], DONE)
  end
  local step_ms = (to[AT] - from[AT]) / (steps - 1)
  return per_second(from, to, DONE, math.max(0, now - to[AT] - step_ms))
end

-- The arrivals and the completions per second over the last 5 to 10 s. Either may be 0, and is nil
-- where it is unknown. Tasks that are cancelled, or that expire in Redis, are no completions.
function recent_rates()
  local samples, _, done = read_flow()
  local arrivals = arrival_rate(samples)
  if call('ZCOUNT', LEASES, '(' .. integer(now), '+inf') == 0 then
    return nil, 0
  elseif not samples[1] or now - samples[1][AT] < EVERY_MS then
    return nil, nil
  end
  samples[#samples + 1] = { now, false, done }
  return arrivals, completion_rate(samples)
end
