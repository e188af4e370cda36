#!lua
-- Have a job that is done run its failed rows again. Over maxmemory, Redis refuses this script.
--
-- A call that is repeated has the same `token`. Returns how many rows will run, or -1 if the job is not done.
local jobs = require('lib/jobs/jobs')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args)
  local job = jobs.read(q, args.id)
  if job and job.retry_token == args.token then
    return job.retried
  elseif not (job and job.state == 'done') then
    return -1
  end
  job.retry_token, job.retried = args.token, job.retriable or 0
  if job.retried > 0 then
    jobs.restart(q, job)
  end
  return job.retried
end)
