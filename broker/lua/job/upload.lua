#!lua
-- Add the next `count` rows, from the row `first`, to an incomplete job. Their inputs have so many `bytes`.
-- Over maxmemory, Redis refuses this script.
--
-- The blobs are the bytes to keep with the rows; the result's fields if they have failed already, or else
-- ''; and their entries. Returns nothing, or a code and a message.
local jobs = require('lib/jobs/jobs')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  local job, kept, failure = jobs.read(q, args.id), blobs(), blobs()
  local fault = jobs.why_not_open(job, args.first)
  if fault then
    return { 'job_gone', fault }
  elseif args.first < job.total then
    return {}
  end
  local bytes = args.bytes + #kept + #failure
  fault = jobs.why_too_large(q, job, 'input', bytes)
  if fault then
    return { 'job_too_large', fault }
  end

  if failure == '' then
    for entry in blobs do
      jobs.push_entry(q, job, entry)
    end
    job.unfed = job.unfed + args.count
  else
    jobs.store_results(q, job, args.first, args.count, { status = 'rejected', json = failure })
  end
  jobs.add_kept(q, job, kept)
  job.total, job.input_bytes = job.total + args.count, job.input_bytes + bytes
  jobs.start_expiry(q, job)
  jobs.touch(q, job)
  return {}
end)
