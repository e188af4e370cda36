#!lua
-- Admit the entry that Python has made of a dead letter, and delete the letter. A refusal keeps it.
--
-- Returns nothing if the task is admitted, or a code and a message.
local admission = require('lib/admission')
local dead_letters = require('lib/results/dead_letters')
local entries = require('lib/entries')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  if redis.call('EXISTS', dead_letters.key(q, args.serial)) == 0 then
    return entries.load(q, args.entry.name) and {} or { 'not_found', 'the dead letter is gone' }
  end
  local refusal = admission.admit(q, admission.read(args.entry, blobs), {}).refusals[1]
  return function()
    if refusal then
      return { refusal.code, refusal.message }
    end
    dead_letters.delete(q, args.serial)
    return {}
  end
end)
