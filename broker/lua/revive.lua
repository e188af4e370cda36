#!lua
-- Admit a dead letter again, under a new id and with fresh attempts, and delete the letter.
-- It keeps its other options and its reply streams, but no ttl or delay. A refusal keeps the letter.
--
-- ARGV: the letter's entry id, and the new task id.
-- Returns nothing if the task is admitted, or a code and a message.
-- uses: lanes results chunks admission

local DEAD = prefix .. 'dead'
local entry = call('XRANGE', DEAD, ARGV[1], ARGV[1])[1]
if not entry then
  return call('EXISTS', record_key(ARGV[2])) == 1 and {} or { 'not_found', 'the dead letter is gone' }
end
local letter = task_of(entry)
letter.terms[SINCE], letter.terms[EXPIRES] = now, 0
local code, message = admit(ARGV[2], letter.input, nil, entry[2][4],
  letter.terms, cjson.encode(letter.terms))
if not code then
  call('XDEL', DEAD, ARGV[1])
end
commit()
return { code, message }
