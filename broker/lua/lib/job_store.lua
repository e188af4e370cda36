-- How a job is stored, and how it ends.
--
-- The hash job:ID has the field `head`, which is the table that jobs.read returns, `metadata`, the
-- bytes kept with pages under k0, k1 and so on, and each run of results under its first row's number.
-- The list job:ID:inputs has the pages that are not all in line yet. A running job's keys never expire.
--
-- A row is `unfed` until it enters the line, and then `fed` until its result is stored here.
--@include lib/routes

-- One table, since a script may have only 200 names. ACTIVE lists the jobs that need a worker.
local jobs = { ACTIVE = prefix .. 'jobs:active' }
--@private

-- ALL scores "ID TENANT" with the time at which the job expires. BYTES has what each job stores, and
-- under a space and a tenant, the sum over that tenant's jobs.
local ALL, BYTES = prefix .. 'jobs', prefix .. 'jobs:bytes'
-- Keys outlast their job by this, so that a worker can free them off Redis's main thread.
local GRACE_MS = 2000
-- What Redis spends on a field besides its value, and on a job besides its fields.
local FIELD_BYTES, JOB_BYTES = 100, 1000
local SAMPLE_EVERY_MS = 15000

local loaded, as_stored = {}, {}

-- The limits that version 0.1.0 stored have none for jobs.
local function limit(name)
  return limits[name] or cjson.decode(DEFAULT_LIMITS)[name]
end

function jobs.key(id, part)
  return prefix .. 'job:' .. id .. (part and ':' .. part or '')
end

local function add_to(key, field, change)
  if change ~= 0 and call('HINCRBY', key, field, integer(change)) <= 0 then
    call('HDEL', key, field)
  end
end

local function totals_of(job)
  local runs = job.state == 'running'
  return { unfed = runs and job.unfed or 0, fed = runs and job.fed or 0, bytes = job.bytes, expires = job.expires }
end

-- Nil if the job is unknown or has expired.
function jobs.read(id)
  local head = not loaded[id] and call('HGET', jobs.key(id), 'head')
  local job = head and cmsgpack.unpack(head)
  if job and (job.expires or math.huge) > now then
    loaded[id], as_stored[id] = job, totals_of(job)
  end
  return loaded[id]
end

-- From now on, the job lasts for job_ttl_s, or if it has ended, for its own result_ttl if that is less.
function jobs.start_expiry(job)
  job.expires = now + math.min(limit('job_ttl_ms'), job.ended and job.ttl_ms or math.huge)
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

local function expire_index()
  local last = call('ZRANGE', ALL, -1, -1, 'WITHSCORES')[2]
  expire_keys(last ~= 'inf' and tonumber(last), ALL, BYTES)
end

-- Write a job that has changed. The queue's and the tenant's totals follow from this.
function jobs.save(job)
  local before, after = as_stored[job.id], totals_of(job)
  call('HSET', jobs.key(job.id), 'head', cmsgpack.pack(job))
  for _, kind in ipairs({ 'unfed', 'fed' }) do
    add_to(STATE, kind .. '_rows', after[kind] - before[kind])
    add_to(prefix .. 'jobs:' .. kind, job.tenant, after[kind] - before[kind])
  end
  add_to(BYTES, job.id, after.bytes - before.bytes)
  add_to(BYTES, ' ' .. job.tenant, after.bytes - before.bytes)
  if after.expires or before.expires then
    call('ZADD', ALL, job.expires and integer(job.expires) or 'inf', job.id .. ' ' .. job.tenant)
    expire_keys(job.expires, jobs.key(job.id), jobs.key(job.id, 'inputs'))
    expire_index()
  end
  as_stored[job.id] = after
end

-- Why a job may not store `more` bytes, of which `own` count as its 'input' or 'output', or nil.
function jobs.why_too_large(job, kind, own, more)
  local most, for_tenant = limit('max_job_bytes'), limit('max_tenant_job_bytes')
  if job[kind .. '_bytes'] + own > most then
    return "the job's " .. kind .. 's are over max_job_bytes, ' .. integer(most) .. '; split it, or raise that setting'
  end
  local unsaved = job.bytes - as_stored[job.id].bytes
  if job.tenant ~= '' and (call('HGET', BYTES, ' ' .. job.tenant) or 0) + unsaved + more > for_tenant then
    return "the tenant's jobs are over max_tenant_job_bytes, " .. integer(for_tenant) .. '; delete some of them'
  end
end

-- Returns the job, which is incomplete and has no rows, or nil and why there is no room for it.
function jobs.create(id, tenant, terms, ttl_ms, metadata)
  local job = {
    id = id, tenant = tenant, terms = terms, ttl_ms = ttl_ms, state = 'incomplete', created = now, kept_pages = 0,
    total = 0, ok = 0, failed = 0, unfed = 0, fed = 0,
    input_bytes = 0, output_bytes = 0, -- As max_job_bytes counts them.
    bytes = 0, page_bytes = 0, result_bytes = 0, -- As Redis stores them: all, and two parts of that.
  }
  as_stored[id], job.bytes = totals_of(job), JOB_BYTES + #metadata
  local fault = jobs.why_too_large(job, 'input', 0, 0)
  if fault then
    return nil, fault
  end
  call('HSET', jobs.key(id), 'metadata', metadata)
  jobs.start_expiry(job)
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

local function add_field(job, field, value)
  call('HSET', jobs.key(job.id), field, value)
  job.bytes = job.bytes + #value + FIELD_BYTES
  return #value + FIELD_BYTES
end

local function count_page(job, bytes)
  job.bytes, job.page_bytes = job.bytes + bytes, job.page_bytes + bytes
end

function jobs.add_kept(job, kept)
  if kept ~= '' then
    add_field(job, 'k' .. integer(job.kept_pages), kept)
    job.kept_pages = job.kept_pages + 1
  end
end

-- A page is its first row's number, its rows' lengths as JSON and their inputs joined, a line each.
function jobs.add_page(job, first, lengths, inputs)
  local page = integer(first) .. '\n' .. lengths .. '\n' .. inputs
  call('RPUSH', jobs.key(job.id, 'inputs'), page)
  count_page(job, #page)
end

-- The first page: its text, its first row's number, its lengths, and where its inputs start.
function jobs.first_page(job)
  local text = call('LINDEX', jobs.key(job.id, 'inputs'), 0)
  local first, lengths, start = string.match(text or '', '^(%d+)\n([^\n]*)\n()')
  return text and { text = text, first = tonumber(first), lengths = cjson.decode(lengths), start = start }
end

function jobs.drop_page(job, page)
  call('LTRIM', jobs.key(job.id, 'inputs'), 1, -1)
  count_page(job, -#page.text)
end

function jobs.is_ok(json)
  return string.find(json, '^%["status","ok"') ~= nil
end

-- A run of results is its count of rows, their fields and their lengths as JSON, and their outputs
-- joined, a line each.
function jobs.add_results(job, first, count, json, lengths, outputs)
  local run = count .. '\n' .. json .. '\n' .. lengths .. '\n' .. outputs
  job.result_bytes = job.result_bytes + add_field(job, integer(first), run)
  local outcome = jobs.is_ok(json) and 'ok' or 'failed'
  job[outcome] = job[outcome] + count
end

-- Whether a row's result takes more memory than its input frees, on average.
function jobs.is_growing(job)
  return job.result_bytes / (job.ok + job.failed) > job.input_bytes / job.total
end

-- The run that starts at a row, and its count of rows, or nothing.
function jobs.read_results(job, first)
  local run = call('HGET', jobs.key(job.id), integer(first))
  return run, run and tonumber(string.match(run, '^%d+'))
end

-- Free the results and the kept bytes of a job that has ended. The caller saves it.
function jobs.drop_results(job, metadata)
  call('UNLINK', jobs.key(job.id))
  job.bytes, job.kept_pages = JOB_BYTES + #metadata, 0
end

-- Note how far the job has got. Its pace is taken from the older of two such samples.
function jobs.sample(job)
  local sample = { at = now, ended = job.ok + job.failed }
  if not job.newer or now - job.newer.at >= SAMPLE_EVERY_MS then
    job.older, job.newer = job.newer or sample, sample
  end
end

-- What `Job.status` returns, as JSON.
function jobs.status(job)
  local ended, eta_s = job.ok + job.failed, job.ended and 0 or cjson.null
  local is_served = not is_paused and call('ZCOUNT', LEASES, '(' .. integer(now), '+inf') > 0
  if job.state == 'running' and is_served and job.older and ended > job.older.ended then
    eta_s = math.ceil((job.total - ended) * (now - job.older.at) / (ended - job.older.ended) / 100) / 10
  end
  return cjson.encode({
    id = job.id, state = job.state, total = job.total, ok = job.ok, failed = job.failed, eta_s = eta_s, error = job.error,
  })
end

-- Every job ends here, once, as 'done' or 'cancelled'. Its rows that have no result count as failed.
-- Those of them that are in line are cancelled by job/advance.lua. `reason` says why jitney stopped it.
function jobs.finish(job, state, reason)
  if job.state == 'running' and job.unfed > 0 then
    call('HINCRBY', STATE, 'ended', integer(job.unfed))
    call('HINCRBY', prefix .. 'tally', 'cancelled', integer(job.unfed))
  end
  job.state, job.error, job.ended, job.failed = state, reason, now, job.total - job.ok
  call('UNLINK', jobs.key(job.id, 'inputs'))
  count_page(job, -job.page_bytes)
  jobs.start_expiry(job)
  jobs.save(job)
  if job.started then
    routes.send_notice(routes.of(job.terms), job.id, '["status","ok","codec","json","job",""]', jobs.status(job))
  end
end

-- Free a job that is not running.
function jobs.remove(id, tenant)
  add_to(BYTES, ' ' .. tenant, -(call('HGET', BYTES, id) or 0))
  call('HDEL', BYTES, id)
  call('ZREM', ALL, id .. ' ' .. tenant)
  call('UNLINK', jobs.key(id), jobs.key(id, 'inputs'))
  expire_index()
end

function jobs.remove_expired()
  for _, member in ipairs(call('ZRANGE', ALL, '-inf', integer(now), 'BYSCORE', 'LIMIT', 0, PAGE)) do
    jobs.remove(string.match(member, '^([^ ]+) (.*)$'))
  end
end
