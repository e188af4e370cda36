-- The storage format. No other Lua file knows the fields of a task's record or of a stream entry.
-- broker/wire.py reads the entries that scripts hand to Python.
--@include lib/queue

-- A task's terms are its options as stored: a JSON list, which the tasks of one submit share.
local SINCE, CODEC, PRIORITY, TENANT, SIZE, BATCH_KEY, INSTANCE, EXPIRES, STREAM = 1, 2, 3, 4, 5, 6, 7, 8, 9
-- The list may end before any of these. One that is not set, but comes before one that is, is false.
-- ROWS is a pack's count of rows. PLACE is the ticket that orders a row that has left its pack.
local RESULT_TTL, TRACEPARENT, ROWS, PLACE = 10, 11, 12, 13
-- THEN has its queues separated by spaces.
local THEN, NOTIFY = 14, 15
-- Term 16 is named in celery/admit.lua, which alone sets it: other scripts have no local to spare.

-- Packs, the rows that have left them, and tasks with routes are aimed at this instance. No worker has
-- it, and every worker takes them as shared tasks. Stored tasks name it, so it is part of the layout.
local PACKED = '{rows}'

-- Set or, with no value, clear a term that the list may end before. This leaves the list no gap.
local function set_optional_term(terms, term, value)
  for earlier = RESULT_TTL, value and term or 0 do
    terms[earlier] = terms[earlier] or false
  end
  terms[term] = value or terms[term] and false
end

-- Reading an input or an output copies it. A script that reads many stops once its page is full.
local bytes_read = 0
local function counted(text)
  bytes_read = bytes_read + #(text or '')
  return text
end

local function page_is_full()
  return bytes_read >= PAGE_BYTES
end

-- A task's entry has one field, since each further one costs time in every command that meets it:
-- its terms, a newline, the length of its id in two bytes, its id, and its input.
local function body_of(encoded_terms, id, input)
  return encoded_terms .. '\n' .. string.char((#id - #id % 256) / 256, #id % 256) .. id .. input
end

local function write_task(stream, ticket, body)
  call('XADD', stream, ticket, 'task', body)
end

local function body_in(entry)
  return entry[2][2]
end

local function task_of(entry)
  local body = counted(body_in(entry))
  local newline = string.find(body, '\n', 1, true)
  local high, low = string.byte(body, newline + 1, newline + 2)
  local id_end = newline + 2 + 256 * high + low
  return {
    ticket = ticket_of(entry[1]), terms = cjson.decode(string.sub(body, 1, newline - 1)),
    id = string.sub(body, newline + 3, id_end), body = body, input_bytes = #body - id_end,
  }
end

local function input_of(task)
  return string.sub(task.body, #task.body - task.input_bytes + 1)
end

local function change_term(task, term, value)
  task.terms[term] = value
  task.body = body_of(cjson.encode(task.terms), task.id, input_of(task))
end

-- A row that has left its pack keeps its place only while it keeps its ticket.
local function forget_place(task)
  if task.terms[PLACE] then
    task.terms[PLACE] = false
    change_term(task, INSTANCE, (task.terms[THEN] or task.terms[NOTIFY]) and PACKED or '')
  end
end

local function read_task(stream, ticket)
  local entry = call('XRANGE', stream, ticket, ticket)[1]
  return entry and task_of(entry)
end

local function find_task(ticket)
  return read_task(LINE, ticket) or read_task(PARKED, ticket)
end

-- A dead letter is a task's entry with two more fields: its reply names, and its result as JSON.
local function write_letter(task, replies, json)
  call('XADD', DEAD, 'MINID', integer(math.max(0, now - limits.dead_ttl_ms)), '*',
    'task', task.body or body_of(cjson.encode(task.terms), task.id, task.input), 'replies', replies, 'result', json)
  call('PEXPIRE', DEAD, integer(limits.dead_ttl_ms))
end

-- Returns the letter's task and its reply names, or nothing if it is gone.
local function read_letter(entry_id)
  local entry = call('XRANGE', DEAD, entry_id, entry_id)[1]
  if entry then
    return task_of(entry), entry[2][4]
  end
end

-- An entry of a public reply stream is one result, as docs/wire-protocol.md describes it.
-- Replies are written with pcall: a reply key of another type must not stop the batch.
local function write_public_reply(key, id, output, fields)
  if output then
    redis.pcall('XADD', key, '*', 'id', id, 'output', output, unpack(fields))
  else
    redis.pcall('XADD', key, '*', 'id', id, unpack(fields))
  end
end

-- An entry of a private one holds results with equal fields: those as JSON, '', then ids and outputs.
local function write_private_replies(key, json, ids_and_outputs, only_if_open)
  if only_if_open then
    redis.pcall('XADD', key, 'NOMKSTREAM', '*', json, '', unpack(ids_and_outputs))
  else
    redis.pcall('XADD', key, '*', json, '', unpack(ids_and_outputs))
  end
end

-- Or it holds neighbouring rows of a pack: their fields, their outputs' lengths as JSON, the first
-- row's id, and the outputs joined. Only a client that has sent rows meets such an entry.
local function write_private_rows(key, json, lengths, id, outputs)
  redis.pcall('XADD', key, 'NOMKSTREAM', '*', json, lengths, id, outputs)
end

-- An entry of a stream for another queue holds one result, under a serial.
local function write_delivery(key, serial, json, id, output)
  call('XADD', key, serial, json, '', id, output)
end

-- Returns the ids in a private entry that is not one of rows, and the bytes of their outputs.
local function read_private_replies(entry)
  local flat, ids, bytes = entry[2], {}, 0
  for at = 3, #flat, 2 do
    ids[#ids + 1], bytes = flat[at], bytes + #flat[at + 1]
  end
  return ids, bytes
end

-- A task's record is msgpack values in a row: its input's digest and its reply names, then either
-- its ticket, its tenant and any result_ttl in ms or, once it has ended, false, its result's fields
-- as JSON and any output. Only the record of a task that has ended expires.
local RECORD, HEAD_BYTES = prefix .. 'task:', 4096

local function record_of(packed)
  if not packed then
    return nil
  end
  local digest, replies, ticket, fourth, fifth = cmsgpack.unpack(packed)
  return ticket and { digest = digest, replies = replies, ticket = ticket, tenant = fourth, result_ttl = fifth }
    or { digest = digest, replies = replies, json = fourth, output = fifth }
end

local function has_record(id)
  return call('EXISTS', RECORD .. id) == 1
end

-- A long result is read only if `json` or `output` is used.
local function read_record(id)
  local head = call('GETRANGE', RECORD .. id, '0', integer(HEAD_BYTES - 1))
  if #head < HEAD_BYTES then
    return record_of(head ~= '' and head)
  end
  local whole
  local function field(_, name)
    whole = whole or record_of(counted(call('GET', RECORD .. id)))
    return whole[name]
  end
  local fits, _, digest, replies, ticket = pcall(cmsgpack.unpack_limit, head, 3)
  return setmetatable(fits and { digest = digest, replies = replies, ticket = ticket } or {}, { __index = field })
end

local function drop_record(id)
  return call('UNLINK', RECORD .. id)
end

local function drop_ended_record(id)
  return call('PTTL', RECORD .. id) >= 0 and drop_record(id)
end

-- The records of many ids, in their places. An unknown id leaves a gap.
local function read_records(ids)
  local keys = {}
  for index = 1, #ids do
    keys[index] = RECORD .. ids[index]
  end
  local records = call('MGET', unpack(keys))
  for index = 1, #ids do
    records[index] = record_of(records[index])
  end
  return records
end

-- Give a new task its record. If the id has one already, that stays, and is returned.
local function create_record(id, digest, replies, ticket, terms)
  local packed = cmsgpack.pack(digest, replies, ticket, terms[TENANT])
  packed = terms[RESULT_TTL] and packed .. cmsgpack.pack(terms[RESULT_TTL]) or packed
  return not call('SET', RECORD .. id, packed, 'NX') and read_record(id)
end

local function update_record(id, record)
  local packed = cmsgpack.pack(record.digest, record.replies, record.ticket or false, record.tenant or record.json)
  local fifth = record.result_ttl or record.output
  call('SET', RECORD .. id, packed .. (fifth and cmsgpack.pack(fifth) or ''), 'KEEPTTL')
end

-- A task's marks: the attempts it has spent, and how suspect it is of killing processes.
local ALONE, ON_TRIAL = 1, 2
local function read_marks(ticket)
  local attempts, suspicion = string.match(call('HGET', MARKS, ticket) or '0 0', '(%d+) (%d+)')
  return tonumber(attempts), tonumber(suspicion)
end

local function write_marks(ticket, attempts, suspicion)
  call('HSET', MARKS, ticket, attempts .. ' ' .. suspicion)
end

local end_record
--@private

-- What msgpack puts before a string. cmsgpack.pack costs several times as much as joining parts.
local headers = {}
local function header_of(text)
  headers[#text] = headers[#text] or #text < 32 and string.char(160 + #text) or struct.pack('>BI4', 219, #text)
  return headers[#text]
end

-- Put a result in a task's record. Neighbours mostly share the middle part, so it is packed once.
local last_replies, last_json, middle
function end_record(id, record, json, output, ttl_ms)
  if record.replies ~= last_replies or json ~= last_json then
    last_replies, last_json, middle = record.replies, json, cmsgpack.pack(record.replies, false, json)
  end
  local head = header_of(record.digest) .. record.digest .. middle .. (output and header_of(output) or '')
  local is_large = output and #output > 2 ^ 24 -- Joining copies it twice more; APPEND wastes up to 1 MiB.
  call('SET', RECORD .. id, is_large and head or head .. (output or ''), 'PX', ttl_ms)
  if is_large then
    call('APPEND', RECORD .. id, output)
  end
end
