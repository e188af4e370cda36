#!lua
-- Admit a producer's entries. Over maxmemory, Redis refuses this script whole.
--
-- Returns for each refusal its entry's index, its first offset, its count, a code and a message.
local admission = require('lib/admission')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args, blobs)
  if args.keep_open ~= '' then
    require('lib/results/replies').keep_open(q, args.keep_open)
  end
  local refused = {}
  for index, sent in ipairs(args.entries) do
    for _, refusal in ipairs(admission.admit(q, admission.read(sent, blobs), { checks_options = true }).refusals) do
      refused[#refused + 1] = { index - 1, refusal.first, refusal.count, refusal.code, refusal.message }
    end
  end
  return refused
end)
