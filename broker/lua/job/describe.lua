#!lua flags=no-writes
-- Tell where the jobs with these `ids` stand.
--
-- Returns for each nil if it is unknown, or its status as JSON, its tenant, its metadata, and the
-- times in ms at which it was created, has ended and expires, each nil until it is known.
-- Its options come last.
local jobs = require('lib/jobs/jobs')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args)
  local answers = {}
  for index, id in ipairs(args.ids) do
    local job = jobs.read(q, id)
    answers[index] = job and {
      jobs.status(q, job), job.tenant, redis.call('HGET', jobs.key(q, id), 'metadata'),
      job.created, job.ended or false, job.expires or false, job.options_json, job.round or 0,
    } or false
  end
  return answers
end)
