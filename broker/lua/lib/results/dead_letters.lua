-- Tasks that are kept with their inputs after they have failed, for `jitney dead`.
--
-- A letter is a list, named by a serial that is the time of its death in microseconds. It expires by
-- itself. Its member in each index is "OWNER KIND SERIAL BYTES", so it can be taken out without being
-- read, or once it has expired. The owner is a digest of its tenant. The kind is ORDINARY for an error
-- that was final at once, and GRAVE for any other.
--
-- Each letter is a key of its own, so it expires with no worker, and Redis never frees one large key at once.
-- A job keeps its own copy of a failed row's input, since a letter may be dropped, or lie in another queue.
local entries = require('lib/entries')
local ids = require('lib/ids')
local queue = require('lib/queue')

local dead_letters = {}

local call, integer = redis.call, queue.integer

local ORDINARY, GRAVE = '0', '1'
-- The member of the index `bytes` that has the sum over all owners. It sorts after each of them.
local ALL = '~'
-- What Redis spends on a letter besides its values.
local LETTER_BYTES = 1100
local MAX_REMOVED, BRIEF_BYTES = 256, 200
-- The indexes outlast their letters by this, so that even a resting worker empties them in pages.
local GRACE_MS = 300000

local function index(q, name)
  return q.prefix .. 'dead_letters:' .. name
end

function dead_letters.key(q, serial)
  return q.prefix .. 'dead_letter:' .. serial
end

-- Returns a member's owner, kind, serial and bytes.
local function read_member(member)
  return string.match(member, '^(%x+) (%d) (%d+) (%d+)$')
end

local function add_bytes(q, owner, change)
  for _, name in ipairs({ owner, ALL }) do
    if tonumber(call('ZINCRBY', index(q, 'bytes'), integer(change), name)) <= 0 then
      call('ZREM', index(q, 'bytes'), name)
    end
  end
end

local function stored_bytes(q)
  return tonumber(call('ZSCORE', index(q, 'bytes'), ALL)) or 0
end

-- Returns 1 if the letter was still there, and else 0.
local function remove(q, member)
  local owner, kind, serial, bytes = read_member(member)
  q.letters_removed = (q.letters_removed or 0) + 1
  if call('ZREM', index(q, 'by_tenant'), member) == 1 then
    add_bytes(q, owner, -bytes)
  end
  call('ZREM', index(q, 'by_age'), member)
  call('ZREM', index(q, 'by_expiry:' .. kind), member)
  return call('UNLINK', dead_letters.key(q, serial))
end

local function may_remove(q)
  return (q.letters_removed or 0) < MAX_REMOVED
end

-- Delete the letter that has this serial. Returns 1 if it was there, and else 0.
function dead_letters.delete(q, serial)
  local member = call('ZRANGE', index(q, 'by_age'), serial, serial, 'BYSCORE')[1]
  return member and remove(q, member) or 0
end

local function count_dropped(q, count)
  if count > 0 then
    call('HINCRBY', q.state, 'dead_dropped', count)
    queue.set(q, 'dead_dropped_at', integer(q.now))
  end
end

-- The bytes that letters may take, and whether Redis is nearly full. They do not grow then, but for a
-- little room that lets the first failures be kept.
local function room_of(q)
  if not q.dead_room then
    local maxmemory, used = queue.memory(q)
    local is_tight = used > 0.9 * maxmemory
    local share = is_tight and math.max(stored_bytes(q), maxmemory / 64) or math.huge
    q.dead_room = { math.min(q.limits.max_dead_bytes, share, maxmemory > 0 and maxmemory / 4 or math.huge), is_tight }
  end
  return unpack(q.dead_room)
end

local function remove_up_to(q, name, score)
  local left = integer(MAX_REMOVED - math.min(MAX_REMOVED, q.letters_removed or 0))
  for _, member in ipairs(call('ZRANGE', index(q, name), '-inf', integer(score), 'BYSCORE', 'LIMIT', '0', left)) do
    remove(q, member)
  end
end

local function remove_expired(q)
  if not q.has_removed_expired then
    q.has_removed_expired = true
    remove_up_to(q, 'by_expiry:' .. ORDINARY, q.now)
    remove_up_to(q, 'by_expiry:' .. GRAVE, q.now)
    remove_up_to(q, 'by_age', 1000 * (q.now - q.limits.dead_ttl_ms)) -- The setting may have been lowered.
  end
end

-- Drop letters of the tenant that has most until the rest fit: its ordinary ones first, and of each
-- kind the oldest. Returns whether they do fit, since one script removes only a page.
local function make_room(q)
  local room = room_of(q)
  while stored_bytes(q) > room do
    if not may_remove(q) then
      return false
    elseif q.has_removed_expired then
      local owner = call('ZRANGE', index(q, 'bytes'), '1', '1', 'REV')[1] or ALL
      local member = call('ZRANGE', index(q, 'by_tenant'), '[' .. owner, '(' .. owner .. '~', 'BYLEX', 'LIMIT', '0', '1')[1]
      if member then
        count_dropped(q, remove(q, member))
      else -- Redis has lost an index.
        q.letters_removed = (q.letters_removed or 0) + 1
        add_bytes(q, owner, -call('ZSCORE', index(q, 'bytes'), owner))
      end
    end
    remove_expired(q)
  end
  return true
end

-- Redis's allocator has four sizes for each doubling, and a value gets the next that holds it.
local function bytes_of(values)
  local bytes = LETTER_BYTES
  for _, value in ipairs(values) do
    local step = #value > 1024 and 2 ^ (select(2, math.frexp(#value)) - 3) or 1
    bytes = bytes + step * math.ceil(#value / step)
  end
  return bytes
end

local function keep_indexes_until(q, at)
  local expires = integer(math.max(at + GRACE_MS, call('PEXPIRETIME', index(q, 'by_age'))))
  for _, name in ipairs({ 'by_age', 'by_tenant', 'bytes', 'by_expiry:' .. ORDINARY, 'by_expiry:' .. GRAVE }) do
    call('PEXPIREAT', index(q, name), expires)
  end
end

-- What the letters of one range share. `json` has their result's fields.
local function failure_of(json, is_ordinary, expires)
  local flat, fields = cjson.decode(json), {}
  for at = 1, #flat, 2 do
    fields[flat[at]] = flat[at + 1]
  end
  return {
    json = json, kind = is_ordinary and ORDINARY or GRAVE, expires = expires,
    code = fields.code, error_type = fields.error_type or '', brief = string.sub(fields.error, 1, BRIEF_BYTES),
  }
end

-- A letter's values, as broker/admin/dead_letters.py reads them. The first five are its head.
local function values_of(task, failure)
  return {
    task.id, task.tenant, failure.code, failure.error_type, failure.brief,
    failure.json, task.options_json, task.traceparent, task.replies, cmsgpack.pack(task.source), task.input,
  }
end

-- Returns the letter's member.
local function store(q, serial, tenant, failure, values, bytes)
  local owner, key, expires = string.sub(redis.sha1hex(tenant), 1, 16), dead_letters.key(q, serial), integer(failure.expires)
  local member = table.concat({ owner, failure.kind, serial, integer(bytes) }, ' ')
  call('RPUSH', key, unpack(values))
  call('PEXPIREAT', key, expires)
  call('ZADD', index(q, 'by_age'), serial, member)
  call('ZADD', index(q, 'by_tenant'), '0', member)
  call('ZADD', index(q, 'by_expiry:' .. failure.kind), expires, member)
  add_bytes(q, owner, bytes)
  return member
end

-- Store the letter of a task that died at an earlier time, whether or not there is room. Such letters
-- must come oldest first.
function dead_letters.restore(q, task, json, died_ms)
  local failure, newest = failure_of(json, false, died_ms + q.limits.dead_ttl_ms), call('ZRANGE', index(q, 'by_age'), '-1', '-1')[1]
  if failure.expires > q.now then
    local values, serial = values_of(task, failure), math.max(1000 * died_ms, newest and select(3, read_member(newest)) + 1 or 0)
    store(q, integer(serial), task.tenant, failure, values, bytes_of(values))
    keep_indexes_until(q, failure.expires)
  end
end

local function task_at(q, entry, range, offset, input)
  local traceparent, route = entries.column(q, entry, 'traceparents', offset, 1), entry.route
  local job, row = route.job, route.row
  if route.of_job then -- See lib/jobs/job_rows.lua for the names of a job's entries.
    job, row = string.match(route.origin.name, '^(%w+)%-(%d+)')
  end
  return {
    id = ids.of(q, entry, offset), tenant = entry.options.tenant, input = input, options_json = entry.options_json,
    traceparent = traceparent and traceparent.data or '', replies = require('lib/results/replies').of(entry, range),
    source = {
      celery = route.celery, retry_of = route.retry_of, first_queue = route.origin and route.origin.queue,
      job = job, row = row and row + offset,
    },
  }
end

-- Store a task's letter, if there is room or room can be made.
local function keep(q, task, failure)
  local values, room, is_tight = values_of(task, failure), room_of(q)
  local bytes = bytes_of(values)
  if bytes > room or stored_bytes(q) > 2 * room then
    return count_dropped(q, 1)
  end
  local member = store(q, integer(queue.take_tickets(q, 1)), task.tenant, failure, values, bytes)
  if make_room(q) then
    return
  elseif is_tight then
    count_dropped(q, remove(q, member))
  else -- A large letter is to take the place of very many small ones.
    queue.signal(q, 'upkeep')
  end
end

-- Keep a task that was refused. `json` has its result's fields.
function dead_letters.write(q, entry, offset, input, json)
  local failure = failure_of(json, false, q.now + q.limits.dead_ttl_ms)
  keep(q, task_at(q, entry, {}, offset, input), failure)
  keep_indexes_until(q, failure.expires)
end

-- End a range in an error, and keep its tasks.
function dead_letters.finish(q, entry, range, result, is_ordinary)
  local own_ms = is_ordinary and entry.options.result_ttl and math.ceil(1000 * entry.options.result_ttl)
  local failure = failure_of(result.json, is_ordinary, q.now + math.min(own_ms or math.huge, q.limits.dead_ttl_ms))
  for offset = range.first, own_ms ~= 0 and range.first + range.count - 1 or -1 do
    local input = entries.inputs(q, range, offset, 1)
    keep(q, task_at(q, entry, range, offset, input and input.data or ''), failure)
  end
  keep_indexes_until(q, failure.expires)
  range.worker = nil
  require('lib/results/results').finish(q, entry, range, result)
end

-- Remove a page of the letters that have expired or have no room. Returns whether there may be more.
function dead_letters.trim(q)
  remove_expired(q)
  make_room(q)
  return not may_remove(q)
end

-- The serials of at most `count` letters after one serial and up to another, oldest first.
function dead_letters.serials(q, after, last, count)
  local serials = call('ZRANGE', index(q, 'by_age'), '(' .. after, last, 'BYSCORE', 'LIMIT', '0', count)
  for at, member in ipairs(serials) do
    serials[at] = select(3, read_member(member))
  end
  return serials
end

function dead_letters.figures(q)
  local function count(kind)
    return call('ZCOUNT', index(q, 'by_expiry:' .. kind), '(' .. integer(q.now), '+inf')
  end
  local ordinary, dropped = count(ORDINARY), call('HMGET', q.state, 'dead_dropped', 'dead_dropped_at')
  return {
    kept = ordinary + count(GRAVE), ordinary = ordinary, bytes = stored_bytes(q),
    dropped = tonumber(dropped[1]) or 0, dropped_at_ms = tonumber(dropped[2]) or 0,
  }
end

return dead_letters
