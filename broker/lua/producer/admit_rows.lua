#!lua
-- Admit rows: tasks that share their options, and whose ids nobody but their client will use.
-- Neighbours share an entry where they may, and the others are admitted as any task is. Sending
-- the same call twice admits each row once. Over maxmemory, Redis refuses this script whole.
--
-- ARGV: the caller's own reply name, the options as a flat JSON list, the stem of the ids, then
-- the inputs.
-- Returns index (from 0), code and message for each row that is refused; then the index of each
-- pack's first row, and its count of rows.
--@include lib/admission
--@include lib/packing

local FIRST_INPUT = 4
local ARGV, stem = ARGV, ARGV[3]

local fields, replies, terms, fault, changeable = read_options(ARGV[2], ARGV[1])
local encoded_terms = terms and cjson.encode(terms)

local may_pack = terms and not (fields.reply_to or fields.instance or fields.ttl or terms[SINCE] > now or terms[STREAM] == 1)
local most_rows = may_pack and rows_in_a_pack(terms) or 0

local function rows_to_pack(at)
  local most = math.min(most_rows, #ARGV - at + 1)
  return rows_that_fit(most > 1 and math.min(most, room_of(terms[TENANT])) or 0, function(offset)
    return #ARGV[at + offset]
  end)
end

keep_open(ARGV[1])

local refused, packed, at = {}, {}, FIRST_INPUT
while at <= #ARGV do
  local index = at - FIRST_INPUT
  local id, code, message = stem .. integer(index), 'invalid_task', fault
  local count = rows_of_pack(id)
  if not count then
    count = rows_to_pack(at)
    count = count > 1 and not has_record(id) and count
    if count then
      place_pack(id, replies, terms, count, join_inputs(ARGV, at, count))
      room = room - count
    end
  end
  if count then
    code, packed[#packed + 1] = nil, { index, count }
  elseif terms then
    code, message = admit(id, ARGV[at], '', replies, terms, encoded_terms)
  elseif changeable then
    code, message = refuse_unless_known(id, ARGV[at], '', replies, code, message)
  end
  refused[#refused + 1] = code and { index, code, message }
  at = at + (count or 1)
end
commit()
return { refused, packed }
