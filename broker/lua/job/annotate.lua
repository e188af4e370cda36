#!lua flags=allow-oom
-- Replace a job's metadata, unless another caller has changed it. With `drop_results`, free its results
-- too if it has ended.
--
-- The blobs are the metadata that it must have now, and the new. Returns 1 if the job has the new.
local jobs = require('lib/jobs/jobs')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  local job, old, new = jobs.read(q, args.id), blobs(), blobs()
  local metadata = job and redis.call('HGET', jobs.key(q, job.id), 'metadata')
  if metadata == old then
    if job.ended and args.drop_results then
      jobs.drop_results(q, job, metadata)
    end
    redis.call('HSET', jobs.key(q, job.id), 'metadata', new)
    jobs.touch(q, job)
  end
  return (metadata == old or metadata == new) and 1 or 0
end)
