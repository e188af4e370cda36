-- What a queue remembers of Celery's messages, in sorted sets whose scores say until when:
--   revoked, revoked_stamps   ids and stamps' digests, since their messages may have yet to come;
--   reused                    ids that a message has taken over from a task that had not ended;
--   seen                      the fingerprints of the last messages.
local queue = require('lib/queue')

local celery = {}

local call = redis.call

-- These are the bounds that a Celery worker has for revoked ids.
local KEPT_MS, MAX_MEMBERS = 3 * 3600 * 1000, 50000

function celery.remember(q, set, members, kept_ms, max_members)
  if not members[1] then
    return
  end
  kept_ms = kept_ms or KEPT_MS
  local key, score, scored = q.prefix .. 'celery:' .. set, queue.integer(q.now + kept_ms), {}
  for index, member in ipairs(members) do
    scored[2 * index - 1], scored[2 * index] = score, member
  end
  queue.bulk('ZADD', key, scored)
  call('ZREMRANGEBYSCORE', key, '-inf', queue.integer(q.now))
  call('ZREMRANGEBYRANK', key, 0, -(max_members or MAX_MEMBERS) - 1)
  call('PEXPIRE', key, queue.integer(kept_ms))
end

-- Those of some members that are remembered, as a set.
function celery.recall(q, set, members)
  local found = {}
  for first = 1, #members, 2000 do
    local scores = call('ZMSCORE', q.prefix .. 'celery:' .. set, unpack(members, first, math.min(first + 1999, #members)))
    for index, score in ipairs(scores) do
      found[members[first + index - 1]] = score and tonumber(score) > q.now or nil
    end
  end
  return found
end

-- The digests of a task's stamps. They end its envelope: see `Request` in bridge/messages.py.
function celery.stamps_in(envelope)
  local stamps = {}
  if string.sub(envelope, -3) == '"]}' then
    for stamp in string.gmatch(string.match(envelope, '"stamp_digests": %[([%x", ]*)%]}$') or '', '%x+') do
      stamps[#stamps + 1] = stamp
    end
  end
  return stamps
end

return celery
