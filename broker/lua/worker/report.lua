#!lua flags=allow-oom
-- Record what has become of tasks that a worker holds. What it says of any others is ignored, so each
-- result is published once, however often its task ran.
--
-- Each of the `steps` has a `kind`, and names `count` tasks from `first` in an `entry`. Only a
-- charge names none: it is what a tenant's tasks have cost, with the tenant as its blob.
-- Returns the step's index, the first offset and the count of each range that was given its result.
local entries = require('lib/entries')
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local receipts = require('lib/receipts')
local results = require('lib/results/results')
local script = require('lib/script')
local workers = require('lib/workers')

-- Each kind of step is a function of the queue, the step, its entry and one of the ranges that the
-- worker holds of it. It returns true if the range has got its result.
local steps = {}

function steps.start(_, _, _, range)
  range.state, range.purged = 'running', nil
end

-- The blobs are the result's fields, and the offsets and the data of its outputs. If these may answer for
-- equal inputs, the step names their `model`, and one more blob has the fields of such a hit.
-- An error that `is_kept` makes dead letters.
function steps.finish(q, step, entry, range)
  if step.is_kept then
    require('lib/results/dead_letters').finish(q, entry, range, { status = step.status, json = step[1] }, true)
    return true
  end
  local outputs = step.status == 'ok' and payloads.new(step[2], step[3]) or nil
  outputs = outputs and payloads.slice(outputs, range.first - step.first, range.count)
  local reuse = step.model and { model = step.model, json = step[4] }
  results.finish(q, entry, range, { status = step.status, json = step[1], outputs = outputs, reuse = reuse })
  return true
end

-- The tasks return to the front, and spend no attempt. They are `suspect` if they were in a crash.
function steps.hand_back(q, step, entry, range)
  if step.suspect then
    range.purged = nil
    workers.add_suspicion(range)
  end
  workers.requeue(q, entry, range)
end

-- One task has failed an attempt, and has spent `attempts`. After a crash it returns to the front, to run
-- alone. Else it waits for `delay_ms`, with a copy of its input. If that attempt `is_last`, it becomes a
-- dead letter. The blob has the result's fields.
function steps.retry(q, step, entry, range)
  if step.is_last then
    require('lib/results/dead_letters').finish(q, entry, range, { status = 'error', json = step[1] })
    return true
  end
  range.attempts, range.purged = step.attempts, nil
  if step.delay_ms then
    local input = entries.inputs(q, range, range.first, 1)
    if entry.cache_keys then
      require('lib/results/cache').release(q, entry, range)
    end
    range.suspicion = nil
    workers.requeue(q, entry, range)
    if input then
      entries.store_inputs(q, entry, range, input)
    end
    range.state, range.since = step.delay_ms > 0 and 'delayed' or 'waiting', q.now + step.delay_ms
  else
    range.suspicion = range.suspicion or workers.ALONE
    workers.requeue(q, entry, range)
  end
end

-- One task's chunk `seq` of an `epoch`, or with no seq, the restart that opens that epoch. The blobs are its
-- data and its state. If Redis has lost earlier chunks, the task goes back to resume from those that it has.
function steps.chunk(q, step, entry, range)
  local chunks, epoch = require('lib/results/chunks'), range.epoch or 0
  local published = chunks.count(q, entry, step.first)
  if not step.seq and step.epoch > epoch then
    chunks.restart(q, entry, range, step.epoch)
  elseif step.epoch == epoch and step.seq == published then
    chunks.append(q, entry, range, step.first, step[1], step[2])
  elseif step.epoch > epoch or step.epoch == epoch and (step.seq or 0) > published then
    range.purged = nil
    workers.requeue(q, entry, range)
    queue.signal(q, 'heartbeat')
  end
end

-- A worker that was taken for dead has lost its receipts, so its charges may have been counted before.
-- Like its results, they do not count as usage.
local function charge(q, worker, step)
  require('lib/scheduling/lanes').charge(q, step[1], step)
  if q.has_lease == nil then
    q.has_lease = redis.call('ZSCORE', q.prefix .. 'leases', worker)
  end
  if q.has_lease then
    require('lib/usage/usage').charge(q, step[1], step.seconds)
  end
end

-- A cancel ends a task before its worker can tell what it has used. So a finish whose results have `usage`
-- also says when they were pulled, and has their tenant as its last blob. A step of the kind 'spent' has only
-- that and the fields. If the worker was taken for dead meanwhile, another has run them and is counted.
local function count_cancelled(q, worker, step, entry)
  local count = 0
  for offset = step.first, step.first + step.count - 1 do
    local range = entry and entries.range_at(entry, offset)
    count = count + ((not range or range.state == 'freed' or range.status == 'cancelled') and 1 or 0)
  end
  if count > 0 and workers.has_lease_since(q, worker, step.pulled_ms) then
    require('lib/usage/usage').count_tokens(q, step[step.blobs], count, step[1])
  end
end

local function report(q, args, blobs)
  local is_held, ended = workers.fence(args.worker), {}
  for index, step in ipairs(args.steps) do
    for at = 1, step.blobs or 0 do
      step[at] = blobs()
    end
    if step.kind == 'charge' then
      charge(q, args.worker, step)
    end
    local entry = step.entry and entries.load(q, step.entry)
    if step.pulled_ms then
      count_cancelled(q, args.worker, step, entry)
    end
    for _, range in ipairs(entry and steps[step.kind] and entries.select(q, entry, step.first, step.count, is_held) or {}) do
      if steps[step.kind](q, step, entry, range) then
        ended[#ended + 1] = { index - 1, range.first, range.count }
      end
    end
  end
  return ended
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  if args.lease_ms then -- The results before these may have taken long to upload.
    redis.call('ZADD', q.prefix .. 'leases', 'XX', queue.integer(q.now + args.lease_ms), args.worker)
  end
  local known = receipts.read(q, args.worker, args.receipt)
  if known then
    return known
  end
  local ended = report(q, args, blobs)
  return function()
    return receipts.write(q, args.worker, args.receipt, ended)
  end
end)
