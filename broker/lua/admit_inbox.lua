#!lua flags=allow-oom
-- Admit the oldest entries of the public inbox. Each is admitted or answered with a refusal,
-- and deleted, in the same step.
--
-- Returns how many entries remain.
-- uses: lanes results chunks admission

local INBOX = prefix .. 'tasks'
local done, bytes, known_terms = {}, 0, {}

local function admit_entry(entry_id, list)
  local fields, fault = read_fields(list)
  local id, reply = fields.id or entry_id, fields.reply_to or DEFAULT_REPLY
  local code, message, terms, changeable = 'invalid_task', fault, nil, false
  if not fault and not fields.input then
    message = 'the field input is missing'
  elseif not fault then
    terms, message, changeable = read_terms(fields, math.min(now, tonumber(string.match(entry_id, '%d+'))))
  end
  bytes = bytes + #(fields.input or '')
  if terms then
    -- Tasks with equal terms share one table, and so join their lane in one command.
    local encoded = cjson.encode(terms)
    known_terms[encoded] = known_terms[encoded] or terms
    code, message = admit(id, fields.input, nil, reply, known_terms[encoded], encoded)
  elseif changeable then
    code, message = refuse_unless_known(id, fields.input, nil, reply, code, message)
  end
  if code then
    publish(reply, id, refusal('rejected', code, message))
  end
end

-- Entries may be large, and reading one copies it, so only a few are read at a time.
local from, count = '-', 1
while #done < PAGE and bytes < PAGE_BYTES / 4 do
  local entries = call('XRANGE', INBOX, from, '+', 'COUNT', count)
  for _, entry in ipairs(entries) do
    if bytes < PAGE_BYTES / 4 then
      admit_entry(entry[1], entry[2])
      done[#done + 1] = entry[1]
    end
  end
  if #entries < count then
    break
  end
  from, count = '(' .. done[#done], math.min(2 * count, 4)
end
commit()
bulk('XDEL', INBOX, done)
return call('XLEN', INBOX)
