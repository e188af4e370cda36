#!lua flags=allow-oom
-- Admit the entries that Python has made of a page of another queue's outbox: stages, or notices.
--
-- The first blob names that queue and its outbox. Each entry has the `serial` of its first task. A page
-- always starts at the outbox's head, so the last serial that was admitted tells of all before it, and a
-- task is admitted once however late or often it is sent.
--
-- An input that is too large ends its chain, and makes a dead letter of a notice. A budget that is used up
-- also ends a chain, but a job's rows and notices wait for it as they do for room. Returns nothing if all
-- were taken. Else it returns the serial of the first that found no room, and 1 if the whole queue is full.
local admission = require('lib/admission')
local outboxes = require('lib/results/outboxes')
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local script = require('lib/script')

local KEPT_MS = 7 * 24 * 3600 * 1000

local function refuse(q, entry, sent, refusal)
  if entry.route.origin then
    return admission.send_refusal(q, entry, refusal)
  end
  local failure = require('lib/results/routes').failure('rejected', 'too_large', refusal.message, 'attempts', '0')
  local input = payloads.item(sent.inputs, refusal.first - sent.first)
  require('lib/results/dead_letters').write(q, entry, refusal.first, input, failure.json)
end

-- Returns the refusal for the first task that found no room, or nil.
local function admit(q, sent, received)
  local outcome = admission.admit(q, sent, { is_delivery = true, skip = math.max(0, received + 1 - sent.serial) })
  for _, refusal in ipairs(outcome.refusals) do
    local can_wait = sent.route.of_job or not sent.route.origin
    if refusal.code == 'queue_full' or refusal.code == 'over_budget' and can_wait then
      return refusal
    end
    refuse(q, outcome.entry, sent, refusal)
  end
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  local key = q.prefix .. 'received:' .. blobs()
  local received, answer = tonumber(redis.call('GET', key)) or 0, {}
  for _, sent in ipairs(args.entries) do
    local full = admit(q, admission.read(sent, blobs), received)
    local next_serial = sent.serial + (full and full.first - sent.first or payloads.count(sent.inputs))
    received = math.max(received, next_serial - 1)
    if full then
      answer = { next_serial, full.is_whole_queue and 1 or 0 }
      break
    end
  end
  outboxes.meet(q, args.source)
  return function()
    redis.call('SET', key, queue.integer(received), 'PX', queue.integer(KEPT_MS))
    return answer
  end
end)
