#!lua flags=no-writes
-- Read a page of a job's results in order, from a `row` on. With `skip_unended`, it passes over rows that
-- have not ended. Those that a cancelled job has no result for are always passed over.
--
-- Returns nil if the job is unknown. Else it returns its status as JSON, the row at which this page
-- ends, for each run of results its first row and what lib/jobs/jobs.lua has stored, and its count of kept pages.
local jobs = require('lib/jobs/jobs')
local queue = require('lib/queue')
local script = require('lib/script')

local MAX_READS, MAX_ROWS = 512, 4096

return script.run(KEYS, ARGV, function(q, args)
  local job, row, runs = jobs.read(q, args.id), args.row, {}
  if not job then
    return nil
  end
  for _ = 1, MAX_READS do
    if row >= math.min(job.total, args.row + MAX_ROWS) or queue.page_is_full(q) then
      break
    end
    local run, count = jobs.read_results(q, job, row)
    if run then
      runs[#runs + 1] = { row, run }
    elseif not (job.ended or args.skip_unended) then
      break
    end
    row = row + (count or 1)
  end
  return { jobs.status(q, job), row, runs, job.kept_pages }
end)
