#!lua flags=allow-oom
-- Read a page of the public inbox. Python parses it, and passes it to worker/admit_inbox as entries.
--
-- So that workers do not all parse the same page, a `reader` gets nil for a moment after another reader
-- has had one. Otherwise the reply is the page's number, which worker/admit_inbox checks, the time in
-- ms, the inbox's length, and the page's stream entries.
local queue = require('lib/queue')
local script = require('lib/script')

local call = redis.call

local TURN_MS = 250
-- What a field costs, however short it is.
local FIELD_BYTES = 100

return script.run(KEYS, ARGV, function(q, args)
  local inbox, page = q.prefix .. 'tasks', {}
  local length, state = call('XLEN', inbox), call('HMGET', q.state, 'inbox_page', 'inbox_reader', 'inbox_read_at')
  if args.reader and length > 0 then
    if state[2] and state[2] ~= args.reader and q.now < state[3] + TURN_MS then
      return nil
    end
    queue.set(q, 'inbox_reader', args.reader)
    queue.set(q, 'inbox_read_at', queue.integer(q.now))
  elseif args.reader and state[2] then
    call('HDEL', q.state, 'inbox_reader')
  end

  -- Entries may be large, and reading one copies it, so they are read one at a time.
  local after = args.after
  while #page < math.min(length, args.count) and after ~= args.last and not queue.page_is_full(q) do
    local entry = call('XRANGE', inbox, '(' .. after, args.last, 'COUNT', '1')[1]
    if not entry then
      break
    end
    for _, text in ipairs(entry[2]) do
      q.bytes_read = q.bytes_read + #text + FIELD_BYTES
    end
    page[#page + 1], after = entry, entry[1]
  end
  return { tonumber(state[1]) or 0, q.now, length, page }
end)
