#!lua flags=no-writes
-- Read the heads of a page of dead letters, `after` one serial and up to the `last`. If that is '', it is
-- the newest that there could be now, so letters that keep coming cannot keep the caller going.
--
-- Returns the next call's `after` and `last`, which are equal at the end, and each serial with its head.
local dead_letters = require('lib/results/dead_letters')
local queue = require('lib/queue')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, args)
  local last, heads = args.last ~= '' and args.last or queue.integer(q.last_ticket), {}
  local serials = dead_letters.serials(q, args.after, last, '512')
  for _, serial in ipairs(serials) do
    local head = redis.call('LRANGE', dead_letters.key(q, serial), '0', '4')
    heads[#heads + 1] = head[1] and { serial, unpack(head) } or nil
  end
  return { serials[#serials] or last, last, heads }
end)
