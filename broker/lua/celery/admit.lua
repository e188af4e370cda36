#!lua flags=allow-oom
-- Admit the entries that Python has made of Celery's messages, or answer them with a refusal. With
-- `cancel`, the sound ones end as cancelled instead.
--
-- An entry's digests are its messages' fingerprints, and each message is dealt with once, however
-- often it comes. Another message under the same id is another task, as it is in Celery.
-- An entry also has for each task any of the `faults` found already, and whether it is `kept` as a
-- dead letter if it is refused.
--
-- Returns the room that is left, and for each task 'taken', 'refused', 'known' or 'full'.
local admission = require('lib/admission')
local celery = require('lib/celery/celery')
local entries = require('lib/entries')
local ids = require('lib/ids')
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local script = require('lib/script')

-- A dead worker's page comes again before any other message, so few fingerprints are needed. After
-- these, a message is still known for as long as its task is.
local MAX_SEEN, MIN_SEEN_MS = 2000, 600 * 1000
local FINGERPRINT_BYTES = 8

local function fingerprint_of(entry, offset)
  return string.sub(entry.digests or '', FINGERPRINT_BYTES * offset + 1, FINGERPRINT_BYTES * (offset + 1))
end

local function refuse(q, entry, sent, refusal)
  admission.send_refusal(q, entry, refusal)
  for offset = refusal.first, refusal.first + refusal.count - 1 do
    if sent.kept[offset + 1] then
      local json = require('lib/results/routes').failure('rejected', refusal.code, refusal.message, 'attempts', '0').json
      require('lib/results/dead_letters').write(q, entry, offset, payloads.item(sent.inputs, offset), json)
    end
  end
end

local function cancel(q, entry, offset)
  queue.tally(q, 1, 'cancelled')
  require('lib/results/routes').send(q, entry, { first = offset, count = 1 }, require('lib/results/results').cancelled())
end

-- The messages of an entry, with what the queue knows of them.
local function messages_of(q, entry)
  local chosen = entries.column(q, entry, 'ids', 0, entry.count)
  local envelopes = entries.column(q, entry, 'envelopes', 0, entry.count)
  local task_ids, fingerprints = {}, {}
  for offset = 0, entry.count - 1 do
    task_ids[offset + 1], fingerprints[offset + 1] = payloads.item(chosen, offset), fingerprint_of(entry, offset)
  end
  local tasks, seen = ids.find_all(q, chosen), celery.recall(q, 'seen', fingerprints)
  local revoked, messages = celery.recall(q, 'revoked', task_ids), {}
  local has_stamps = envelopes and redis.call('EXISTS', q.prefix .. 'celery:revoked_stamps') == 1
  for index, id in ipairs(task_ids) do
    local earlier, fingerprint = tasks[index - 1], fingerprints[index]
    messages[index] = {
      id = id, fingerprint = fingerprint, earlier = earlier,
      is_known = seen[fingerprint] or earlier and fingerprint_of(earlier.entry, earlier.offset) == fingerprint,
      is_revoked = revoked[id]
        or has_stamps and next(celery.recall(q, 'revoked_stamps', celery.stamps_in(payloads.item(envelopes, index - 1)))),
    }
  end
  return messages
end

-- Deal with a message that is not to be admitted, and return its verdict. Returns nil for any other.
local function refuse_or_skip(q, entry, sent, offset, message, cancels)
  local refusal = { first = offset, count = 1, code = 'invalid_task', message = sent.faults[offset + 1] }
  if message.is_known then
    return 'known'
  elseif message.is_revoked or cancels and refusal.message == '' then
    cancel(q, entry, offset)
    return 'taken'
  elseif refusal.message == '' and message.earlier and not message.earlier.entry.route.celery then
    -- That task's callers would get this one's result.
    refusal.code, refusal.message = 'id_conflict', 'the id belongs to a task that did not come from Celery'
  end
  if refusal.message ~= '' then
    refuse(q, entry, sent, refusal)
    return 'refused'
  end
end

local function admit(q, sent, cancels, verdicts)
  local entry = admission.open(q, sent)
  local messages = messages_of(q, entry)
  for index, message in ipairs(messages) do
    message.verdict = refuse_or_skip(q, entry, sent, index - 1, message, cancels)
    for _, range in ipairs(message.verdict and entries.select(q, entry, index - 1, 1, { absent = true }) or {}) do
      range.state = 'freed'
    end
  end
  for _, refusal in ipairs(admission.admit(q, sent, { checks_options = true, takes_over_ids = true }).refusals) do
    if refusal.code ~= 'queue_full' then
      refuse(q, entry, sent, refusal)
    end
    for index = refusal.first + 1, refusal.first + refusal.count do
      messages[index].verdict = refusal.code == 'queue_full' and 'full' or 'refused'
    end
  end

  local seen, reused = {}, {}
  for _, message in ipairs(messages) do
    verdicts[#verdicts + 1] = message.verdict or 'taken'
    seen[#seen + 1] = message.verdict ~= 'full' and message.verdict ~= 'known' and message.fingerprint or nil
    reused[#reused + 1] = not message.verdict and message.earlier and message.earlier.range.state ~= 'ended' and message.id or nil
  end
  celery.remember(q, 'seen', seen, math.max(MIN_SEEN_MS, q.limits.result_ttl_ms), MAX_SEEN)
  celery.remember(q, 'reused', reused)
end

return script.run(KEYS, ARGV, function(q, args, blobs)
  local verdicts = {}
  for _, sent in ipairs(args.entries) do
    admit(q, admission.read(sent, blobs), args.cancel, verdicts)
  end
  return { admission.room(q), verdicts }
end)
