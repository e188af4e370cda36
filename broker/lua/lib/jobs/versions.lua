-- The model versions of a job's outputs. base/versions.py explains the rule, and the words that state them.
--
-- A job's head may have `versions`, with the one that it holds for each stage, and `model_version`, which is
-- that of all its outputs, or false if they have none or several.
local versions = {}

local function fields_of(json)
  local fields = {}
  local flat = string.find(json, '_version', 1, true) and cjson.decode(json) or {}
  for index = 1, #flat, 2 do
    fields[flat[index]] = flat[index + 1]
  end
  return fields
end

local function named(version)
  return version == '' and 'none' or version
end

-- Note the versions of a successful result that a job is about to store. Returns why it may not, or nil.
function versions.admit(job, json)
  local fields = fields_of(json)
  for stage, version in string.gmatch((fields.exclusive_version or '') .. ' ' .. (fields.earlier_versions or ''), '(%d+)=([^ ]*)') do
    job.versions = job.versions or {}
    job.versions[stage] = job.versions[stage] or version
    if job.versions[stage] ~= version then
      return string.format('the model version has changed from %s to %s%s, and mixed_versions is refuse',
        named(job.versions[stage]), named(version), stage == '0' and '' or ' at an earlier stage of the chain')
    end
  end
  job.model_version = (job.ok == 0 or job.model_version == fields.model_version) and fields.model_version or false
end

return versions
