#!lua flags=allow-oom
-- Cancel a job that has not ended, and a page of its rows that are under way. With `delete`, free it too.
--
-- Returns how many of its rows have got no result because of this call, and 1 if more are under way.
local job_rows = require('lib/jobs/job_rows')
local jobs = require('lib/jobs/jobs')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args)
  local job, cancelled = jobs.read(q, args.id), 0
  if job and not job.ended then
    cancelled = job.started and job.unfed + job.fed or 0
    jobs.finish(q, job, 'cancelled')
  end
  local is_all = job_rows.cancel(q, args.id)
  if is_all then
    redis.call('ZREM', q.prefix .. 'timers', 'job ' .. args.id)
  end
  if job and args.delete then
    jobs.remove(q, job.id, job.tenant)
  end
  return { cancelled, is_all and 0 or 1 }
end)
