-- Tasks that are kept with their inputs after they have failed, for `jitney dead`.
local entries = require('lib/entries')
local ids = require('lib/ids')
local queue = require('lib/queue')
local replies = require('lib/replies')
local results = require('lib/results')

local dead_letters = {}

local call = redis.call

local function oldest_kept(q)
  return queue.integer(math.max(0, q.now - q.limits.dead_ttl_ms))
end

-- Keep one task of a range. broker/dead_letters.py reads these fields.
function dead_letters.write(q, entry, range, offset, input, json)
  local key, traceparent = q.prefix .. 'dead_letters', entries.column(q, entry, 'traceparents', offset, 1)
  queue.stamp(q)
  call('XADD', key, 'MINID', oldest_kept(q), '*',
    'id', ids.of(q, entry, offset), 'input', input, 'result', json, 'options', entry.options_json,
    'traceparent', traceparent and traceparent.data or '', 'replies', replies.of(entry, range),
    'celery', entry.route.celery and '1' or '')
  call('PEXPIRE', key, queue.integer(q.limits.dead_ttl_ms))
end

-- End a range that has used up its attempts, and keep its tasks.
function dead_letters.finish(q, entry, range, result)
  for offset = range.first, range.first + range.count - 1 do
    local input = entries.inputs(q, range, offset, 1)
    dead_letters.write(q, entry, range, offset, input and input.data or '', result.json)
  end
  range.worker = nil
  results.finish(q, entry, range, result)
end

function dead_letters.trim(q)
  call('XTRIM', q.prefix .. 'dead_letters', 'MINID', oldest_kept(q))
end

return dead_letters
