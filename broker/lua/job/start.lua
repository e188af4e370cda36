#!lua flags=allow-oom
-- End the upload of a job that must have `total` rows. They wait from now on.
--
-- Returns nothing, or a code and a message.
local jobs = require('lib/jobs/jobs')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args)
  local job = jobs.read(q, args.id)
  if job and job.started then
    return {}
  end
  local fault = jobs.why_not_open(job, args.total)
  if fault then
    return { 'job_gone', fault }
  end
  job.state, job.started, job.expires = 'running', q.now, nil
  jobs.touch(q, job)
  if job.unfed == 0 then
    jobs.finish(q, job, 'done')
  end
  return {}
end)
