#!lua
-- Begin a job, which is incomplete until job/start.lua. Over maxmemory, Redis refuses this script.
--
-- The blobs are its options, those of its rows, and its metadata. Returns nothing, or a code and a message.
local admission = require('lib/admission')
local entries = require('lib/entries')
local jobs = require('lib/jobs/jobs')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  if jobs.read(q, args.id) then
    return {}
  end
  local options, row_options, metadata = blobs(), blobs(), blobs()
  local decoded = entries.decode_options(q, options)
  local fault, over = admission.fault_of(q, decoded), q.limits.budget_period and require('lib/usage/budgets').check(q, decoded.tenant)
  if fault or over then
    return fault and { 'invalid_task', fault } or { 'over_budget', over.message }
  end
  jobs.remove_expired(q)
  fault = select(2, jobs.create(q, args.id, options, row_options, metadata))
  return fault and { 'job_too_large', fault } or {}
end)
