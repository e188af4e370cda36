#!lua flags=allow-oom
-- Admit Celery messages, or answer them with a refusal. Each is dealt with once, however often
-- it comes. What its result will need, its request, is kept until that has been delivered.
--
-- ARGV: the bridge's reply name, then for each message a fingerprint, its id, input and request
-- ('' if nobody can be answered), its options as a flat JSON list, its eta and expiry in ms (0
-- for none), and any fault found already. A fault with an input makes a dead letter of it.
-- Returns the room that is left, and for each message 'taken', 'refused', 'known' or 'full'.
-- uses: lanes results chunks admission

local CELERY, REQUESTS, REVOKED = ARGV[1], prefix .. 'celery:requests', prefix .. 'celery:revoked'
local known_terms = {}

local function terms_of(options, eta, expires)
  local fields, fault = read_fields(cjson.decode(options))
  local replies, terms, changeable = CELERY .. (fields.reply_to and ' ' .. fields.reply_to or ''), nil, false
  if not fault then
    terms, fault, changeable = read_terms(fields, now)
  end
  if not terms then
    return nil, replies, fault, changeable
  end
  terms[SINCE] = math.max(terms[SINCE], math.min(eta, now + 1000 * MAX_SECONDS))
  if expires > 0 and expires < (terms[EXPIRES] > 0 and terms[EXPIRES] or now + 1000 * MAX_SECONDS) then
    terms[EXPIRES] = expires
  end
  return terms, replies
end

local function keep_letter(id, input, terms, code, message)
  local key = prefix .. 'dead'
  local body = body_of(cjson.encode(terms or read_terms({}, now)), id, input)
  call('XADD', key, 'MINID', integer(math.max(0, now - limits.dead_ttl_ms)), '*', 'task', body,
    'replies', CELERY, 'result', refusal('rejected', code, message, 'attempts', '0').json)
  call('PEXPIRE', key, integer(limits.dead_ttl_ms))
end

-- A refused message leaves no record, so that its id stays free. Its fingerprint stands in.
local function is_first(fingerprint)
  return call('SET', prefix .. 'celery:refused:' .. fingerprint, '', 'NX', 'PX', result_ttl)
end

local function answer(id, request, result)
  call('HSET', REQUESTS, id, request)
  publish(CELERY, id, result)
end

local function admit_message(fingerprint, id, input, request, options, eta, expires, fault)
  local record = { cmsgpack.unpack(call('GET', record_key(id)) or '') }
  local known = record[1] and has_reply(record[2], CELERY)
  if not known and request ~= '' and (tonumber(call('ZSCORE', REVOKED, id)) or 0) > now then
    if not is_first(fingerprint) then
      return 'known'
    end
    answer(id, request, refusal('cancelled', 'cancelled', 'the task was cancelled'))
    return 'taken'
  end

  local code, message, terms, replies, changeable = 'invalid_task', fault, nil, nil, false
  if fault == '' then
    terms, replies, message, changeable = terms_of(options, tonumber(eta), tonumber(expires))
  end
  if terms then
    -- Tasks with equal terms share one table, and so join their lane in one command.
    local encoded = cjson.encode(terms)
    known_terms[encoded] = known_terms[encoded] or terms
    code, message = admit(id, input, nil, replies, known_terms[encoded], encoded)
  elseif changeable then
    code, message = refuse_unless_known(id, input, nil, replies, code, message)
  end

  if code == 'queue_full' then
    return 'full'
  elseif not code and not known then
    call('HSET', REQUESTS, id, request)
    return 'taken'
  elseif not code then
    -- The caller may have forgotten the result. With no request, its links are not sent again.
    if not record[3] and call('HEXISTS', REQUESTS, id) == 0 then
      publish(CELERY, id, result_of(record[4]), record[5])
    end
    return 'known'
  elseif not is_first(fingerprint) then
    return 'known'
  end
  -- Celery has one result for each id, so a refusal must not take an earlier task's place.
  if known or fault ~= '' and input ~= '' or request == '' then
    keep_letter(id, input, terms, code, message)
  end
  if known then
    return 'known'
  elseif request ~= '' then
    answer(id, request, refusal('rejected', code, message))
  end
  return 'refused'
end

local verdicts = {}
for at = 2, #ARGV, 8 do
  verdicts[#verdicts + 1] = admit_message(unpack(ARGV, at, at + 7))
end
commit()
return { room, verdicts }
