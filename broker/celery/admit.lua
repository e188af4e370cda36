#!lua flags=allow-oom
-- Admit Celery messages, or answer them with a refusal. Each is dealt with once, however often
-- it comes. What its result will need, its request, is kept until that has been delivered.
--
-- ARGV: the bridge's reply name, then for each message a fingerprint, its id, input and request
-- ('' if nobody can be answered), its options as a flat JSON list, its stamps' digests with spaces
-- between them, its eta and expiry in ms (0 for none), and any fault found already.
-- A fault with an input makes a dead letter of it, and so does any refusal whose result is ignored.
-- The fault '{cancelled}' ends the task as a revoke does.
-- Returns the room that is left, and for each message 'taken', 'refused', 'known' or 'full'.
-- It stops short once the outputs of tasks that it already knows fill a page.
--@include lib/admission

local CELERY, REQUESTS = ARGV[1], prefix .. 'celery:requests'

-- The term that has a task's output keep its dates and time zones.
local KEEPS_TIMES = 16

local function is_revoked(id, stamps)
  for stamp in string.gmatch(stamps, '%S+') do
    if (tonumber(call('ZSCORE', prefix .. 'celery:revoked_stamps', stamp)) or 0) > now then
      return true
    end
  end
  return (tonumber(call('ZSCORE', prefix .. 'celery:revoked', id)) or 0) > now
end

local function terms_of(options, eta, expires)
  local fields, replies, terms, fault, changeable = read_options(options, CELERY)
  if not terms then
    return nil, replies, fault, changeable
  end
  terms[SINCE] = math.max(terms[SINCE], math.min(eta, now + 1000 * MAX_SECONDS))
  if expires > 0 and expires < (terms[EXPIRES] > 0 and terms[EXPIRES] or now + 1000 * MAX_SECONDS) then
    terms[EXPIRES] = expires
  end
  -- Those who read a public reply stream cannot read the extension that keeps a time as it is.
  set_optional_term(terms, KEEPS_TIMES, terms[CODEC] == 'msgpack' and not fields.reply_to)
  return terms, replies
end

-- A refused message leaves no record, so that its id stays free. Its fingerprint stands in.
local function is_first(fingerprint)
  return call('SET', prefix .. 'celery:refused:' .. fingerprint, '', 'NX', 'PX', integer(limits.result_ttl_ms))
end

local function answer(id, request, result)
  call('HSET', REQUESTS, id, request)
  publish(CELERY, id, result)
end

local bytes = 0
local function admit_message(fingerprint, id, input, request, options, stamps, eta, expires, fault)
  local record = read_record(id)
  local known = record and has_reply(record.replies, CELERY)
  bytes = bytes + #(record and record.output or '')
  if fault == '{cancelled}' or not known and request ~= '' and is_revoked(id, stamps) then
    if known or not is_first(fingerprint) then
      return 'known'
    end
    answer(id, request, refusal('cancelled', 'cancelled', 'the task was cancelled'))
    return 'taken'
  end

  local terms, replies, why_not, changeable = nil, nil, fault, false
  if fault == '' then
    terms, replies, why_not, changeable = terms_of(options, tonumber(eta), tonumber(expires))
  end
  local code, message = admit_with(id, input, replies, terms, why_not, changeable)

  if code == 'queue_full' then
    return 'full'
  elseif not code and not known then
    call('HSET', REQUESTS, id, request)
    return 'taken'
  elseif not code then
    -- The caller may have forgotten the result. With no request, its links are not sent again.
    if not record.ticket and call('HEXISTS', REQUESTS, id) == 0 then
      publish(CELERY, id, result_of(record.json), record.output)
    end
    return 'known'
  elseif not is_first(fingerprint) then
    return 'known'
  end
  -- Celery has one result for each id, so a refusal must not take an earlier task's place.
  local is_unheard = request == '' or string.find(request, '^{"ignore_result": true')
  if known or fault ~= '' and input ~= '' or is_unheard then
    local task = { id = id, input = input, terms = terms or read_terms({}, now) }
    write_letter(task, CELERY, refusal('rejected', code, message, 'attempts', '0').json)
  end
  if known then
    return 'known'
  elseif request ~= '' then
    answer(id, request, refusal('rejected', code, message))
  end
  return 'refused'
end

local verdicts = {}
for at = 2, #ARGV, 9 do
  verdicts[#verdicts + 1] = admit_message(unpack(ARGV, at, at + 8))
  if bytes >= PAGE_BYTES then
    break
  end
end
commit()
return { room, verdicts }
