-- Ends a range of tasks, whatever the cause, and stores its results so that they can be looked up.
local entries = require('lib/entries')
local ids = require('lib/ids')
local outboxes = require('lib/results/outboxes')
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local replies = require('lib/results/replies')
local routes = require('lib/results/routes')

local results = {}

local call = redis.call

-- A record lasts so long after a cancel, so that the canceller can see its worker let go of it.
local RECALL_MS = 2000
-- A larger output is not joined to its header in Lua, which would copy it twice more.
local MAX_JOINED_BYTES = 2 ^ 24

function results.cancelled()
  return routes.failure('cancelled', 'cancelled', 'the task was cancelled')
end

function results.expired()
  return routes.failure('expired', 'expired', "the task's ttl ran out before it started")
end

local function key_of(q, entry, first)
  return q.prefix .. 'result:' .. entries.address(entry, first)
end

-- The results of a range are stored under one key.
function results.store(q, entry, range, json, outputs)
  local key, header = key_of(q, entry, range.first), payloads.header(outputs, json)
  local is_large = #outputs.data > MAX_JOINED_BYTES
  call('SET', key, is_large and header or header .. outputs.data, 'PXAT', queue.integer(range.expires))
  if is_large then
    call('APPEND', key, outputs.data)
  end
  if entry.read_results then
    entry.read_results[range.first] = nil
  end
end

-- Parts of a range keep the key that it had when it ended, which is at the offset `run`.
local function read_run(q, entry, range)
  entry.read_results = entry.read_results or {}
  local run = range.run
  if not entry.read_results[run] then
    local stored = queue.counted(q, call('GET', key_of(q, entry, run)))
    entry.read_results[run] = stored and { payloads.decode(stored) } or {}
  end
  return unpack(entry.read_results[run])
end

-- An ended task's result fields as JSON and its output, or nothing if they are gone.
function results.read(q, task)
  local outputs, json = read_run(q, task.entry, task.range)
  return json, outputs and payloads.item(outputs, task.offset - task.range.run)
end

-- Tell a reply stream that has just asked for a task what the others have heard of it so far.
function results.repeat_to(q, name, task, id)
  if task.entry.options.stream then
    require('lib/results/chunks').replay(q, name, task, id)
  end
  local json, output
  if task.range.state == 'ended' then
    json, output = results.read(q, task)
  end
  if json then
    replies.publish(q, name, {
      entry = task.entry, first = task.offset, count = 1, ids = payloads.of_one(id), json = json,
      outputs = task.range.status == 'ok' and payloads.of_one(output) or nil,
    })
  end
end

local function expire_chunks(q, entry, range, at)
  if entry.options.stream then
    require('lib/results/chunks').expire(q, entry, range, at)
  end
end

local function hand_over(q, entry, range, result)
  routes.hand_over(q, entry, range, result)
  if entry.route.origin then
    return entries.reset(range, { state = 'freed' })
  end
  entries.reset(range, {
    state = 'forwarded', stage = 1, bytes = outboxes.bytes_of_each(#result.outputs.data, range.count),
    since = range.since, ticket = range.ticket, replies = range.replies, epoch = range.epoch,
    -- A job keeps the input of a row that fails, at whichever stage.
    stored = entry.route.job and range.stored, from = entry.route.job and range.from,
  })
end

-- End a range that the caller has selected. A chain comes here twice in its first queue: when its
-- first stage ends, and when its last one answers.
function results.finish(q, entry, range, result)
  if entry.cache_keys then
    require('lib/results/cache').release(q, entry, range, result)
  end
  if range.state ~= 'forwarded' then
    queue.count_ended(q, range.count, result.is_own and result.status)
    require('lib/usage/usage').count(q, entry.options.tenant, range.count, result)
    if result.status == 'error' then
      call('HINCRBY', q.state, 'failed', range.count)
    end
  end
  if result.is_own then
    queue.tally(q, range.count, result.status)
    -- Ids, chunks and public reply streams take a command for each task, so these fill the page too.
    q.entries_read = q.entries_read + math.floor(range.count / 8)
  end
  if routes.goes_on(entry, range, result) then
    return hand_over(q, entry, range, result)
  end

  local worker = result.is_own and range.worker or nil
  if worker then
    queue.signal(q, 'heartbeat')
    worker = range.state == 'held' and not entry.route.job and worker or nil
    entry.keep_until = worker and math.max(entry.keep_until or 0, q.now + RECALL_MS) or entry.keep_until
  end
  result = routes.send(q, entry, range, result)
  if entry.route.origin or entry.route.job then -- Their results are looked up elsewhere.
    return entries.reset(range, { state = 'freed', worker = worker })
  end
  local own_ms = entry.options.result_ttl and math.ceil(1000 * entry.options.result_ttl) or math.huge
  local expires = q.now + math.max(1, math.min(own_ms, q.limits.result_ttl_ms))
  entries.reset(range, {
    state = 'ended', status = result.status, expires = expires, run = range.first,
    worker = worker, replies = range.replies, epoch = range.epoch,
  })
  results.store(q, entry, range, result.json, result.outputs or payloads.empty(range.count))
  ids.expire(q, entry, range, expires)
  expire_chunks(q, entry, range, expires)
end

-- End those of `count` tasks from `first` that are `wanted` with one failure. Returns how many they were.
function results.fail(q, entry, first, count, wanted, failure)
  local failed = 0
  for _, range in ipairs(entries.select(q, entry, first, count, wanted)) do
    failed = failed + range.count
    results.finish(q, entry, range, failure)
  end
  return failed
end

-- End the tasks of an entry that no worker holds, if its deadline has passed.
function results.expire_if_late(q, entry)
  if entry.deadline and entry.deadline <= q.now then
    results.fail(q, entry, 0, entry.count, entries.EXPIRING, results.expired())
  end
end

-- Free the results and chunks of those of `count` tasks from `first` that have ended. What their
-- neighbours share with them is stored anew without them.
function results.forget(q, entry, first, count)
  local runs = {}
  for _, range in ipairs(entries.select(q, entry, first, count, { ended = true })) do
    runs[range.run] = true
    expire_chunks(q, entry, range, 0)
    entries.reset(range, { state = 'freed', worker = range.worker })
  end
  local kept = {}
  for _, range in ipairs(entry.ranges) do
    if runs[range.run] then
      kept[#kept + 1] = { range, read_run(q, entry, range) }
    end
  end
  for run in pairs(runs) do
    call('UNLINK', key_of(q, entry, run))
  end
  for _, part in ipairs(kept) do
    local range, outputs, json = unpack(part)
    if outputs then
      results.store(q, entry, range, json, payloads.slice(outputs, range.first - range.run, range.count))
      range.run = range.first
    end
  end
end

return results
