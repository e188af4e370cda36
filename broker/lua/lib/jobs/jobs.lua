-- How a job is stored, and how it ends. lib/jobs/job_rows.lua admits its rows.
--
-- The hash job:ID has the field `head`, which is the table that jobs.read returns, `metadata`, the
-- bytes kept with pages under k0, k1 and so on, and each run of results under r and its first row's
-- number. The list job:ID:entries has the inputs that have yet to be admitted, an entry in each item,
-- labelled with its first row's number. A running job's keys never expire.
--
-- A row is `unfed` until it is admitted, and then `fed` until its result is stored here.
--
-- A run of rows that has failed is `retriable`: its inputs go to the list job:ID:failed, and its result's
-- field also names the job's `round`. A retry begins the next round with that list as its entries. So all
-- those results are void at once, however many they are, and each is deleted when its rows are fed.
local entries = require('lib/entries')
local outboxes = require('lib/results/outboxes')
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local tenants = require('lib/scheduling/tenants')
local versions = require('lib/jobs/versions')

local jobs = {}

local call, integer = redis.call, queue.integer

-- Keys outlast their job by this, so that a worker can free them off Redis's main thread.
local GRACE_MS = 2000
-- What Redis spends on a field besides its value, and on a job besides its fields.
local FIELD_BYTES, JOB_BYTES = 100, 1000
local SAMPLE_EVERY_MS = 15000
local FULL = 'Redis is at its maxmemory; fetch and delete jobs, or give it more memory'

function jobs.key(q, id, part)
  return q.prefix .. 'job:' .. id .. (part and ':' .. part or '')
end

-- This scores "ID TENANT" with the time at which the job expires.
local function index_key(q)
  return q.prefix .. 'jobs'
end

-- This has what each job stores, and under a space and a tenant, the sum over that tenant's jobs.
local function bytes_key(q)
  return q.prefix .. 'jobs:bytes'
end

local function add_bytes(q, field, change)
  if change ~= 0 and call('HINCRBY', bytes_key(q), field, integer(change)) <= 0 then
    call('HDEL', bytes_key(q), field)
  end
end

local function totals_of(job)
  local unfed = job.state == 'running' and job.unfed or 0
  return { unfed = unfed, paused = job.paused_until and unfed or 0, bytes = job.bytes, expires = job.expires }
end

-- Nil if the job is unknown or has expired. The script's end stores it if it has changed.
function jobs.read(q, id)
  local head = not q.jobs[id] and call('HGET', jobs.key(q, id), 'head')
  local job = head and cmsgpack.unpack(head)
  if job and (job.expires or math.huge) > q.now then
    q.jobs[id] = { job = job, as_stored = totals_of(job) }
  end
  return q.jobs[id] and q.jobs[id].job
end

function jobs.touch(q, job)
  q.jobs[job.id].is_changed = true
end

-- Pause a job for what lib/usage/budgets.lua says it is `over`, or with nil, end its pause. It waits among the
-- throttled lanes, which upkeep looks at when their time has come, or when the tenants' settings change.
function jobs.set_pause(q, job, over)
  if over then
    queue.schedule(q, q.prefix .. 'throttled', { 'job ' .. job.id }, over.ends_ms)
    queue.set(q, 'rows_paused_until', integer(over.ends_ms))
  else
    call('ZREM', q.prefix .. 'throttled', 'job ' .. job.id)
  end
  job.paused_until, job.older, job.newer = over and over.ends, nil, nil
  jobs.touch(q, job)
end

-- From now on, the job lasts for job_ttl_s, or if it has ended, for its own result_ttl if that is less.
function jobs.start_expiry(q, job)
  job.expires = q.now + math.min(q.limits.job_ttl_ms, job.ended and job.ttl_ms or math.huge)
end

local function expire_keys(at, ...)
  for _, key in ipairs({ ... }) do
    if at then
      call('PEXPIREAT', key, integer(at + GRACE_MS))
    else
      call('PERSIST', key)
    end
  end
end

local function expire_index(q)
  local last = call('ZRANGE', index_key(q), '-1', '-1', 'WITHSCORES')[2]
  expire_keys(last ~= 'inf' and tonumber(last), index_key(q), bytes_key(q))
end

-- Write a job that has changed. The queue's and the tenant's totals follow from this.
function jobs.save(q, job)
  local before, after = q.jobs[job.id].as_stored, totals_of(job)
  call('HSET', jobs.key(q, job.id), 'head', cmsgpack.pack(job))
  queue.count(q, 'unfed', after.unfed - before.unfed)
  tenants.count(q, job.tenant, 'unstarted', after.unfed - before.unfed)
  if after.paused ~= before.paused then
    call('HINCRBY', q.state, 'paused_rows', integer(after.paused - before.paused))
  end
  add_bytes(q, job.id, after.bytes - before.bytes)
  add_bytes(q, ' ' .. job.tenant, after.bytes - before.bytes)
  if after.expires or before.expires then
    call('ZADD', index_key(q), job.expires and integer(job.expires) or 'inf', job.id .. ' ' .. job.tenant)
    expire_keys(job.expires, jobs.key(q, job.id), jobs.key(q, job.id, 'entries'), jobs.key(q, job.id, 'failed'))
    expire_index(q)
  end
  q.jobs[job.id] = { job = job, as_stored = after }
end

-- Why a job may not store `more` bytes, which count as its 'input' or 'output', or nil.
function jobs.why_too_large(q, job, kind, more)
  local for_job, for_tenant = q.limits.max_job_bytes, q.limits.max_tenant_job_bytes
  if job[kind .. '_bytes'] + more > for_job then
    return "the job's " .. kind .. 's are over max_job_bytes, ' .. integer(for_job) .. '; split it, or raise that setting'
  end
  local unsaved = job.bytes - q.jobs[job.id].as_stored.bytes
  if job.tenant ~= '' and (call('HGET', bytes_key(q), ' ' .. job.tenant) or 0) + unsaved + more > for_tenant then
    return "the tenant's jobs are over max_tenant_job_bytes, " .. integer(for_tenant) .. '; delete some of them'
  end
end

-- Returns the job, which is incomplete and has no rows, or nil and why there is no room for it.
-- The options of its rows lack `notify`, which is the job's own.
function jobs.create(q, id, options_json, row_options_json, metadata)
  local options = entries.decode_options(q, options_json)
  local job = {
    id = id, tenant = options.tenant, options_json = options_json, row_options_json = row_options_json,
    ttl_ms = options.result_ttl and math.max(1, math.ceil(1000 * options.result_ttl)),
    state = 'incomplete', created = q.now, kept_pages = 0, total = 0, ok = 0, failed = 0, unfed = 0, fed = 0,
    input_bytes = 0, output_bytes = 0, -- As max_job_bytes counts them.
    -- As Redis stores them: all, and parts of that. Another part, `fed_bytes`, comes with the first fed rows.
    bytes = 0, unfed_bytes = 0, result_bytes = 0,
  }
  q.jobs[id], job.bytes = { job = job, as_stored = totals_of(job) }, JOB_BYTES + #metadata
  local fault = jobs.why_too_large(q, job, 'input', 0)
  if fault then
    q.jobs[id] = nil
    return nil, fault
  end
  call('HSET', jobs.key(q, id), 'metadata', metadata)
  queue.stamp(q)
  jobs.start_expiry(q, job)
  jobs.touch(q, job)
  return job
end

-- Why an upload that has sent so many rows cannot go on, or nil.
function jobs.why_not_open(job, rows)
  if not job or job.total < rows then
    return 'the job was deleted during its upload, or Redis has lost data; submit it again'
  elseif job.state ~= 'incomplete' and not job.started then
    return 'the job was cancelled during its upload'
  end
end

local function add_field(q, job, field, value)
  call('HSET', jobs.key(q, job.id), field, value)
  job.bytes = job.bytes + #value + FIELD_BYTES
  return #value + FIELD_BYTES
end

local function failure_field(round, row)
  return 'f' .. integer(round or 0) .. ':' .. integer(row)
end

local function drop_failure(q, job, field)
  local bytes = call('HSTRLEN', jobs.key(q, job.id), field) + FIELD_BYTES
  call('HDEL', jobs.key(q, job.id), field)
  job.bytes, job.result_bytes = job.bytes - bytes, job.result_bytes - bytes
end

-- Inputs count until their rows end, since the limits of the queue do not apply to those that are fed.
local function count_input_bytes(job, unfed, fed)
  job.bytes, job.unfed_bytes, job.fed_bytes = job.bytes + unfed + fed, job.unfed_bytes + unfed, (job.fed_bytes or 0) + fed
end

function jobs.add_kept(q, job, kept)
  if kept ~= '' then
    add_field(q, job, 'k' .. integer(job.kept_pages), kept)
    job.kept_pages = job.kept_pages + 1
  end
end

function jobs.push_entry(q, job, encoded)
  call('RPUSH', jobs.key(q, job.id, 'entries'), encoded)
  count_input_bytes(job, #encoded, 0)
end

-- The inputs of the next entry and its first row's number, or nothing if Redis has lost them.
function jobs.pop_entry(q, job)
  local encoded = queue.counted(q, call('LPOP', jobs.key(q, job.id, 'entries')))
  if encoded then
    count_input_bytes(job, -#encoded, #encoded)
    local inputs, row = payloads.decode(encoded)
    if job.round then
      drop_failure(q, job, failure_field(job.round - 1, row))
    end
    return inputs, tonumber(row)
  end
end

-- Rows that have failed are retriable if their `inputs` are given.
function jobs.store_results(q, job, row, count, result, inputs)
  if inputs then
    local encoded = payloads.encode(inputs, integer(row))
    call('RPUSH', jobs.key(q, job.id, 'failed'), encoded)
    job.bytes, job.retriable_bytes = job.bytes + #encoded, (job.retriable_bytes or 0) + #encoded
    job.retriable, job.error_bytes = (job.retriable or 0) + count, (job.error_bytes or 0) + #result.json
  end
  local run = payloads.encode(result.outputs or payloads.empty(count), result.json)
  job.result_bytes = job.result_bytes + add_field(q, job, inputs and failure_field(job.round, row) or 'r' .. integer(row), run)
  local outcome = result.status == 'ok' and 'ok' or 'failed'
  job[outcome] = job[outcome] + count
end

-- Note how far the job has got. Its pace is taken from the older of two such samples.
local function sample(q, job)
  if not job.newer or q.now - job.newer.at >= SAMPLE_EVERY_MS then
    local latest = { at = q.now, ended = job.ok + job.failed }
    job.older, job.newer = job.newer or latest, latest
  end
end

-- Whether Redis is full, and a row's result takes more memory than its input frees, on average.
local function is_filling_redis(q, job)
  if job.unfed > 0 and (job.result_bytes + (job.retriable_bytes or 0)) / (job.ok + job.failed) > job.input_bytes / job.total then
    local maxmemory, used = queue.memory(q)
    return used > maxmemory
  end
end

-- Take the result of some rows, which were those of `range`. A job that it would take past a limit, or to a
-- second version, is stopped. In a retry that version only fails the rows, so that they can be retried again.
function jobs.add_results(q, id, row, count, result, range)
  local job = jobs.read(q, id)
  if not (job and job.state == 'running') then
    return
  end
  count_input_bytes(job, 0, -math.floor((job.fed_bytes or 0) * count / math.max(job.fed, count)))
  local conflict = result.status == 'ok' and versions.admit(job, result.json)
  if conflict and job.round then
    conflict, result = nil, require('lib/results/routes').failure('error', 'model_version_changed', conflict)
  end
  local bytes = result.outputs and #result.outputs.data or #result.json
  local fault = jobs.why_too_large(q, job, 'output', bytes) or conflict and conflict .. '; submit the job again'
  if not fault then
    local inputs = result.status ~= 'ok' and range
      and (range.refused_inputs or range.stored and entries.inputs(q, range, range.first, count))
    jobs.store_results(q, job, row, count, result, inputs)
    job.fed, job.output_bytes = job.fed - count, job.output_bytes + bytes
    sample(q, job)
    jobs.touch(q, job)
    fault = is_filling_redis(q, job) and FULL
  end
  if fault then
    jobs.finish(q, job, 'cancelled', fault)
  elseif job.ok + job.failed == job.total then
    jobs.finish(q, job, 'done')
  end
end

-- The run of results that starts at a row, and its count of rows, or nothing.
function jobs.read_results(q, job, row)
  local found = call('HMGET', jobs.key(q, job.id), 'r' .. integer(row), failure_field(job.round, row))
  local run = queue.counted(q, found[1] or found[2])
  return run, run and tonumber(string.match(run, '^%d+'))
end

-- Free the results and the kept bytes of a job that has ended.
function jobs.drop_results(q, job, metadata)
  call('UNLINK', jobs.key(q, job.id), jobs.key(q, job.id, 'failed'))
  job.bytes, job.kept_pages, job.retriable, job.retriable_bytes = JOB_BYTES + #metadata, 0, nil, nil
end

-- Begin the next round of a job that is done, with its retriable rows.
function jobs.restart(q, job)
  if call('EXISTS', jobs.key(q, job.id, 'failed')) == 1 then -- If Redis has lost it, feeding says so.
    call('RENAME', jobs.key(q, job.id, 'failed'), jobs.key(q, job.id, 'entries'))
  end
  job.state, job.round, job.failed = 'running', (job.round or 0) + 1, job.failed - job.retriable
  job.unfed, job.unfed_bytes, job.output_bytes = job.retriable, job.retriable_bytes, job.output_bytes - job.error_bytes
  job.retriable, job.retriable_bytes, job.error_bytes = nil, nil, nil
  job.ended, job.expires, job.head, job.older, job.newer = nil, nil, nil, nil, nil
  jobs.touch(q, job)
end

-- What `Job.status` returns, as JSON.
function jobs.status(q, job)
  local ended, eta_s = job.ok + job.failed, job.ended and 0 or cjson.null
  if job.state == 'running' and not job.paused_until and job.older and ended > job.older.ended and queue.is_served(q) then
    eta_s = math.ceil((job.total - ended) * (q.now - job.older.at) / (ended - job.older.ended) / 100) / 10
  end
  return cjson.encode({
    id = job.id, state = job.state, total = job.total, ok = job.ok, failed = job.failed, eta_s = eta_s,
    model_version = job.model_version or nil, error = job.error, paused_until = job.paused_until,
  })
end

local function send_notice(q, job)
  local options = entries.decode_options(q, job.options_json)
  if options.notify then
    outboxes.send(q, 'notice ' .. options.notify, options, {
      name = job.id, total = 1, first = 0, count = 1, options_json = job.options_json, route = { job_ended = true },
      json = '["status","ok","codec","json"]', outputs = payloads.of_one(jobs.status(q, job)),
    })
  end
end

-- Every job ends here, once, as 'done' or 'cancelled'. Its rows that have no result count as failed,
-- and upkeep cancels those that were admitted. `reason` says why jitney has stopped the job.
function jobs.finish(q, job, state, reason)
  if job.state == 'running' and job.unfed > 0 then
    queue.count_ended(q, job.unfed, 'cancelled')
    queue.tally(q, job.unfed, 'cancelled')
  end
  if job.fed > 0 then
    queue.schedule(q, q.prefix .. 'timers', { 'job ' .. job.id }, q.now)
  end
  if job.paused_until then
    jobs.set_pause(q, job, nil)
  end
  job.state, job.error, job.ended, job.failed = state, reason, q.now, job.total - job.ok
  call('UNLINK', jobs.key(q, job.id, 'entries'))
  count_input_bytes(job, -job.unfed_bytes, -(job.fed_bytes or 0))
  if state == 'cancelled' and job.retriable then
    call('UNLINK', jobs.key(q, job.id, 'failed'))
    job.bytes, job.retriable, job.retriable_bytes = job.bytes - job.retriable_bytes, nil, nil
  end
  jobs.start_expiry(q, job)
  jobs.save(q, job)
  if job.started then
    send_notice(q, job)
  end
end

-- Free a job that is not running.
function jobs.remove(q, id, tenant)
  add_bytes(q, ' ' .. tenant, -(call('HGET', bytes_key(q), id) or 0))
  call('HDEL', bytes_key(q), id)
  call('ZREM', index_key(q), id .. ' ' .. tenant)
  call('UNLINK', jobs.key(q, id), jobs.key(q, id, 'entries'), jobs.key(q, id, 'failed'))
  expire_index(q)
  q.jobs[id] = nil
end

function jobs.remove_expired(q)
  for _, member in ipairs(queue.due_in(q, index_key(q), '100')) do
    jobs.remove(q, string.match(member, '^([^ ]+) (.*)$'))
  end
end

return jobs
