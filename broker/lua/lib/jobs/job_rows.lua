-- Admits a job's rows, an entry at a time.
--
-- Only one entry of a job has waiting tasks at a time, and that is the job's `head`. When a pull takes
-- the head's last task, the next entry joins the back of the lane. So a job takes turns with its
-- tenant's other tasks and jobs.
local admission = require('lib/admission')
local entries = require('lib/entries')
local instances = require('lib/instances')
local jobs = require('lib/jobs/jobs')
local payloads = require('lib/payloads')
local queue = require('lib/queue')

local job_rows = {}

local LOST = "Redis has lost the job's inputs; see that its maxmemory-policy is noeviction"

-- Rows that wait to be retried leave the lane, as do those at later stages of a chain. So that these
-- do not become the whole job, the rows under way are bounded by what the fleet could be working on.
local function may_have_more(q, job)
  local per_instance = math.max(4096, 4 * q.limits.max_batch_size)
  return job.fed < 2 * per_instance or job.fed < (instances.count(q) + 2) * per_instance
end

local function needs_entry(q, job)
  if job.state ~= 'running' or job.unfed == 0 then
    return false
  end
  local head = job.head and entries.load(q, job.head)
  return not (head and entries.has(head, { waiting = true })) and may_have_more(q, job)
end

-- A job pauses while its tenant is over a budget, and goes on once it is not.
local function is_paused(q, job)
  local over = q.limits.budget_period and require('lib/usage/budgets').check(q, job.tenant)
  if over or job.paused_until then
    jobs.set_pause(q, job, over)
  end
  return over
end

local function admit_next(q, job)
  local inputs, row = jobs.pop_entry(q, job)
  if not inputs then
    return jobs.finish(q, job, 'cancelled', LOST)
  end
  local count = payloads.count(inputs)
  job.head = job.id .. '-' .. queue.integer(row) .. (job.round and '-' .. queue.integer(job.round) or '')
  job.unfed, job.fed = job.unfed - count, job.fed + count
  jobs.touch(q, job)
  local outcome = admission.admit(q, {
    name = job.head, total = count, first = 0, inputs = inputs, digests = '',
    options_json = job.row_options_json, route = { job = job.id, row = row },
  }, { is_unlimited = true })
  for _, refusal in ipairs(outcome.refusals) do
    queue.count_ended(q, refusal.count)
    admission.send_refusal(q, outcome.entry, refusal, payloads.slice(inputs, refusal.first, refusal.count))
  end
  return outcome
end

-- Admit a job's next entry if it needs one. Returns what lib/admission.lua does, or nil.
function job_rows.feed(q, id)
  local job, outcome = jobs.read(q, id), nil
  if job and job.paused_until and is_paused(q, job) then
    return
  end
  while job and needs_entry(q, job) and not is_paused(q, job) do
    if outcome and queue.page_is_full(q) then -- The entries so far have no task that is to run.
      queue.schedule(q, q.prefix .. 'timers', { 'job ' .. id }, q.now)
      break
    end
    outcome = admit_next(q, job)
  end
  return outcome
end

-- Cancel a page of the rows that a job which has ended still has under way. Returns whether that was all.
function job_rows.cancel(q, id)
  local results, key = require('lib/results/results'), jobs.key(q, id, 'open')
  local names, done = redis.call('SRANDMEMBER', key, '128'), 0
  while done < #names and (done == 0 or not queue.page_is_full(q)) do
    done = done + 1
    local entry = entries.load(q, names[done])
    if entry then
      results.fail(q, entry, 0, entry.count, entries.UNENDED, results.cancelled())
    end
  end
  queue.bulk('SREM', key, { unpack(names, 1, done) })
  return redis.call('EXISTS', key) == 0
end

-- Any change to a job may let it have more rows, so each is fed before it is stored.
function job_rows.commit(q)
  for id, loaded in pairs(q.jobs) do
    if loaded.is_changed then
      job_rows.feed(q, id)
      jobs.save(q, loaded.job)
    end
  end
end

return job_rows
