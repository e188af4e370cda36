#!lua flags=allow-oom
-- Admit the entries that Python has made from a page of the inbox, and delete that page in the same
-- step. An entry that has a `fault`, or that the queue's limits refuse, gets a refusal as its result.
-- With `cancel`, all new tasks end as cancelled, whatever the limits.
--
-- Returns how many tasks were new. Returns nil, and does nothing, if another call has admitted from the
-- inbox since this page was read.
local admission = require('lib/admission')
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local results = require('lib/results/results')
local script = require('lib/script')

local function admit(q, sent, cancel)
  if sent.fault and not cancel then
    local refusal = { first = 0, count = payloads.count(sent.inputs), code = 'invalid_task', message = sent.fault }
    admission.send_refusal(q, admission.open(q, sent), refusal)
    return 0
  end
  local rules = { checks_options = not cancel, is_unlimited = cancel, bypasses_cache = cancel }
  local outcome, count = admission.admit(q, sent, rules), 0
  for _, refusal in ipairs(outcome.refusals) do
    admission.send_refusal(q, outcome.entry, refusal)
  end
  for _, range in ipairs(outcome.admitted) do
    count = count + range.count
    if cancel then
      results.finish(q, outcome.entry, range, results.cancelled())
    end
  end
  return count
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  if (tonumber(redis.call('HGET', q.state, 'inbox_page')) or 0) ~= args.page then
    return nil
  end
  local count = 0
  for _, sent in ipairs(args.entries) do
    count = count + admit(q, admission.read(sent, blobs), args.cancel)
  end
  queue.set(q, 'inbox_page', queue.integer(args.next_page))
  return function()
    queue.bulk('XDEL', q.prefix .. 'tasks', args.inbox_ids)
    return count
  end
end)
