-- Equal inputs are computed once.
--
-- At admission, a task is ended with the output that is stored under its key. If there is none, it shares the
-- run of an equal task, or becomes the *leader* that later ones wait for. A sharing task keeps its input and
-- its ticket, and is in no lane. It waits only for a leader that is as urgent, and that cannot be held back
-- unless it can be too. A run that gives no output to reuse leaves a note, so its equals then run side by side.
--
-- A task's *key* is a digest of its input and of the options that might change its output. An entry has
-- the keys of its tasks in `cache_keys`. A task's *rank* is its priority, and whether it may be held back.
--
-- The hash cache_leaders has, for each key and rank, the address of the task that is on its way to run.
-- The set sharing:KEY has the tasks that wait for such a task, by rank and then by ticket. When one that
-- they may be waiting for has ended or is delayed, their key is *reviewed*, by upkeep if that takes long.
local cache_store = require('lib/results/cache_store')
local entries = require('lib/entries')
local lanes = require('lib/scheduling/lanes')
local payloads = require('lib/payloads')
local queue = require('lib/queue')

local cache = {}

local call = redis.call

local KEY_BYTES = 40
local NO_KEY = string.rep(' ', KEY_BYTES)
-- A script would take too long to digest a larger input, or to copy a larger output.
local MAX_PAYLOAD_BYTES = 2 * 2 ^ 20
-- Looking at a task, and ending a range, fill a page as copying so many bytes does.
local TASK_BYTES, RANGE_BYTES = 768, 8192

local function spend(q, bytes)
  q.bytes_read = q.bytes_read + bytes
end

local function leaders_key(q)
  return q.prefix .. 'cache_leaders'
end

local function sharing_key(q, key)
  return q.prefix .. 'sharing:' .. key
end

local function rank_of(entry)
  return 2 * entry.options.level + (lanes.is_sending(entry) and 1 or 0)
end

local function member_of(entry, range, offset)
  return string.format('%d:%d:%s.%d', rank_of(entry), entries.ticket_of(range, offset), entry.name, offset)
end

local function task_at(q, address)
  local name, offset = string.match(address, '^(.*)%.(%d+)$')
  return entries.load(q, name), tonumber(offset)
end

local function key_at(entry, offset)
  local key = string.sub(entry.cache_keys, KEY_BYTES * offset + 1, KEY_BYTES * (offset + 1))
  return key ~= NO_KEY and key or nil
end

local function add_keys(q, entry, range)
  local options, inputs, keys = entry.options, entries.stored_inputs(q, range), {}
  local context = cmsgpack.pack(options.tenant, options.codec or '', options.batch_key or '', options.size)
  for index = 1, range.count do
    local at = range.first - range.from + index - 1
    local fits = inputs and payloads.length(inputs, at) <= MAX_PAYLOAD_BYTES
    keys[index] = fits and redis.sha1hex(context .. payloads.item(inputs, at)) or NO_KEY
  end
  local old = entry.cache_keys or string.rep(NO_KEY, entry.count)
  entry.cache_keys = string.sub(old, 1, KEY_BYTES * range.first) .. table.concat(keys)
    .. string.sub(old, KEY_BYTES * (range.first + range.count) + 1)
end

-- The address of an equal task that one of this rank may wait for, or nil. It is at least as urgent, and
-- is never held back unless this one is too: a chain in a circle would wait for itself.
local function find_leader(q, key, rank)
  local fields = { key .. rank }
  for other = 0, rank - 1, 2 do
    fields[#fields + 1] = key .. other
  end
  for _, address in ipairs(call('HMGET', leaders_key(q), unpack(fields))) do
    local name = address and string.match(address, '^(.*)%.')
    if name and (q.entries[name] or call('EXISTS', entries.key(q, name)) == 1) then -- Redis may have lost it.
      return address
    end
  end
end

-- What is to become of a task: an item that answers for it, or the state 'sharing' or 'waiting'.
-- One that shares already goes on doing so unless it is answered, or is the one that is `reviewed`.
local function judge(q, entry, range, offset, is_reviewed, is_held_back)
  local key, is_settled = key_at(entry, offset), range.state == 'sharing' and not is_reviewed
  if not (key and q.limits.cache_ttl_ms) then
    return 'waiting'
  end
  local item
  if is_reviewed or not queue.page_is_full(q) then
    item = cache_store.read(q, key, entries.ticket_of(range, offset))
  elseif not is_settled and cache_store.has(q, key) then
    queue.schedule(q, q.prefix .. 'timers', { 'sharing ' .. key }, q.now)
    return 'sharing'
  end
  spend(q, TASK_BYTES)
  if item and not (item.output and is_held_back) then
    return item.output and item or 'waiting'
  elseif is_settled or find_leader(q, key, rank_of(entry)) then
    return 'sharing'
  end
  call('HSET', leaders_key(q), key .. rank_of(entry), entries.address(entry, offset))
  return 'waiting'
end

local function set_sharing(q, entry, range, is_sharing)
  for offset = range.first, is_sharing ~= (range.state == 'sharing') and range.first + range.count - 1 or -1 do
    local key, member = sharing_key(q, key_at(entry, offset)), member_of(entry, range, offset)
    if is_sharing then
      call('ZADD', key, '0', member)
    else
      call('ZREM', key, member)
    end
  end
  range.state = is_sharing and 'sharing' or 'waiting'
end

local function answer(q, entry, range, json, outputs)
  local stages = entry.options['then']
  json = stages and string.gsub(json, '"exclusive_version","0=', '"exclusive_version","' .. #stages .. '=') or json
  json = require('lib/results/routes').with_field(json, 'queued_ms', queue.integer(math.max(0, q.now - range.since)))
  queue.count(q, 'cached', range.count)
  queue.tally(q, range.count, 'cached')
  require('lib/results/results').finish(q, entry, range, { status = 'ok', json = json, outputs = payloads.of(outputs), is_cached = true })
end

local function any()
  return true
end

-- Judge the tasks of a range that has been selected, and add the parts that are to run to `waiting`.
-- Neighbours with the same verdict are dealt with together.
local function settle(q, entry, range, waiting, reviewed_offset)
  local runs, last, options = {}, nil, entry.options
  -- A hit would add to an outbox at once, so it must wait while that is full.
  local is_held_back = lanes.is_sending(entry) and require('lib/results/outboxes').is_over_bound(q, options.tenant, options.level)
  for offset = range.first, range.first + range.count - 1 do
    local verdict = judge(q, entry, range, offset, offset == reviewed_offset, is_held_back)
    local item = type(verdict) == 'table' and verdict
    verdict = item and item.json or verdict
    if not (last and last.verdict == verdict) then
      last = { first = offset, count = 0, verdict = verdict, outputs = item and {} }
      runs[#runs + 1] = last
      spend(q, item and RANGE_BYTES or 0)
    end
    last.count = last.count + 1
    if item then
      last.outputs[last.count] = item.output
    end
  end
  for _, run in ipairs(runs) do
    local part = entries.select(q, entry, run.first, run.count, any)[1]
    set_sharing(q, entry, part, run.verdict == 'sharing')
    if run.outputs then
      answer(q, entry, part, run.verdict, run.outputs)
    elseif run.verdict == 'waiting' then
      waiting[#waiting + 1] = part
    end
  end
end

-- Take selected ranges that have just been admitted, or have fallen due. Each of their tasks is answered,
-- or shares the run of an equal one, or stays as it is. Returns the ranges that do.
function cache.consult(q, entry, ranges)
  local left = {}
  for _, range in ipairs(ranges) do
    if range.state == 'waiting' and not (entry.options.stream or entry.options.instance) then
      add_keys(q, entry, range)
      settle(q, entry, range, left)
    else
      left[#left + 1] = range
    end
  end
  return left
end

-- A result is reused no longer than its own task or job has asked to keep it.
local function ttl_ms_of(q, entry)
  local job = entry.route.job and require('lib/jobs/jobs').read(q, entry.route.job)
  local own_ms = entry.options.result_ttl and math.ceil(1000 * entry.options.result_ttl) or job and job.ttl_ms
  return math.min(q.limits.cache_ttl_ms, own_ms or math.huge)
end

-- A range of an entry with keys is about to end with a result, or with none, to be tried again later.
-- The result has `reuse` if it may answer for others.
function cache.release(q, entry, range, result)
  if range.state == 'sharing' then
    return set_sharing(q, entry, range, false)
  elseif range.state == 'forwarded' or result and result.is_cached then
    return
  end
  local has_run = result and result.status ~= 'cancelled' and result.status ~= 'expired'
  local ttl_ms, rank = has_run and q.limits.cache_ttl_ms and ttl_ms_of(q, entry), rank_of(entry)
  for index = 0, range.count - 1 do
    local key = key_at(entry, range.first + index)
    if key then
      spend(q, TASK_BYTES)
      local is_awaited = call('EXISTS', sharing_key(q, key)) == 1
      if call('HGET', leaders_key(q), key .. rank) == entries.address(entry, range.first + index) then
        call('HDEL', leaders_key(q), key .. rank)
      end
      if ttl_ms then
        local fits = result.reuse and payloads.length(result.outputs, index) <= MAX_PAYLOAD_BYTES
        cache_store.write(q, key, ttl_ms, is_awaited, result.reuse, fits and payloads.item(result.outputs, index))
      end
      if is_awaited then
        q.keys_to_review = q.keys_to_review or {}
        q.keys_to_review[key] = true
      end
    end
  end
end

-- Judge the tasks that wait under a key anew, until the first of each rank has a task to wait for, which
-- is then right for the rest too. Their neighbours are answered with them if they can be, since loading an
-- entry costs far more. Returns whether that was all.
function cache.review(q, key)
  local set, after, must_stop = sharing_key(q, key), '-', queue.page_is_full(q)
  while not must_stop do
    local member = call('ZRANGE', set, after, '+', 'BYLEX', 'LIMIT', '0', '1')[1]
    if not member then
      return true
    end
    local rank, address = string.match(member, '^(%d):%d+:(.*)$')
    local entry, offset = task_at(q, address)
    for _, range in ipairs(entry and entries.select_all(q, entry, { sharing = true }) or {}) do
      settle(q, entry, range, {}, offset)
    end
    spend(q, RANGE_BYTES + (entry and TASK_BYTES * #entry.ranges or 0))
    if not (entry and entries.range_at(entry, offset).state == 'sharing') then
      call('ZREM', set, member)
      must_stop = queue.page_is_full(q) -- Only after a task has left, or the next call would get no further.
    else
      after = '[' .. rank + 1
    end
  end
  return false
end

-- This comes when the script has done all else, since a review splits ranges that it may have selected.
function cache.commit(q)
  local timers = {}
  for key in pairs(q.keys_to_review) do
    timers[#timers + 1] = not cache.review(q, key) and 'sharing ' .. key or nil
  end
  if timers[1] then
    queue.schedule(q, q.prefix .. 'timers', timers, q.now)
  end
end

-- The task whose run a sharing one waits for, or nil.
function cache.leader_of(q, task)
  local address = find_leader(q, key_at(task.entry, task.offset), rank_of(task.entry))
  if address then
    local entry, offset = task_at(q, address)
    return { entry = entry, offset = offset, range = entries.range_at(entry, offset) }
  end
end

return cache
