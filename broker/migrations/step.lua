#!lua flags=allow-oom
-- Make one step of a migration: some `changes` that write the new and delete the old.
--
-- Returns 1. If the count of `steps` is not the stored one, another migration has made a step since this
-- one was planned. Then it changes nothing, and returns 0.
local admission = require('lib/admission')
local dead_letters = require('lib/results/dead_letters')
local entries = require('lib/entries')
local ids = require('lib/ids')
local jobs = require('lib/jobs/jobs')
local outboxes = require('lib/results/outboxes')
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local results = require('lib/results/results')
local script = require('lib/script')

local call = redis.call

-- Each kind of change is a function of the queue, the change and the blobs. See steps.py.
local kinds = {}

function kinds.command(_, change, blobs)
  local words = {}
  for index = 1, change.words do
    words[index] = blobs()
  end
  call(unpack(words))
end

function kinds.rename(_, _, blobs)
  local old, new = blobs(), blobs()
  if call('EXISTS', old) == 1 then
    call('RENAME', old, new)
  end
end

function kinds.entry(q, change, blobs)
  local sent = admission.read(change.entry, blobs)
  local entry = admission.open(q, sent)
  entry.instance = entry.options.instance
  for _, fields in ipairs(change.ranges) do
    local range = entries.select(q, entry, fields.first, fields.count, { absent = true })[1]
    local own = payloads.slice(sent.inputs, range.first, range.count)
    entries.reset(range, fields)
    ids.register(q, entry, range)
    if range.state == 'ended' then
      results.store(q, entry, range, blobs(), own)
      ids.expire(q, entry, range, range.expires)
    elseif range.state ~= 'forwarded' then
      entries.store_inputs(q, entry, range, own)
      range.ticket = fields.ticket -- The old one keeps its place in the lane.
    end
  end
  if entry.route.job then -- If the job has ended, upkeep cancels these rows.
    queue.schedule(q, q.prefix .. 'timers', { 'job ' .. entry.route.job }, q.now)
  end
end

function kinds.message(q, change, blobs)
  local sent = admission.read(change.entry, blobs)
  local columns = sent.columns or {}
  outboxes.send(q, change.destination, entries.decode_options(q, sent.options_json), {
    name = sent.name, total = sent.total, first = 0, count = sent.total, options_json = sent.options_json,
    route = sent.route, json = blobs(), outputs = sent.inputs, ids = columns.ids, envelopes = columns.envelopes,
  })
end

function kinds.dead_letter(q, change, blobs)
  local task = { source = change.source, traceparent = '' }
  task.id, task.input, task.options_json, task.replies = blobs(), blobs(), blobs(), blobs()
  task.tenant = entries.decode_options(q, task.options_json).tenant
  dead_letters.restore(q, task, blobs(), change.died_ms)
end

-- The job's bytes have been counted already, but not its rows.
function kinds.job(q, change)
  local job = change.head
  q.jobs[job.id] = { job = job, as_stored = { unfed = 0, paused = 0, bytes = change.counted_bytes, expires = job.expires } }
  jobs.touch(q, job)
end

function kinds.job_results(q, change, blobs)
  local result = { status = change.status, json = blobs(), outputs = payloads.new(blobs(), blobs()) }
  local count = payloads.count(result.outputs)
  result.outputs = result.status == 'ok' and result.outputs or nil
  jobs.add_results(q, change.job, change.row, count, result)
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  if tonumber(call('HGET', q.state, 'migration_steps')) ~= args.steps then
    return 0
  end
  call('HINCRBY', q.state, 'migration_steps', '1')
  q.maxmemory, q.used_memory = 0, 0 -- A full Redis must not make the migration stop a job.
  for _, change in ipairs(args.changes) do
    kinds[change.kind](q, change, blobs)
  end
  return 1
end, true)
