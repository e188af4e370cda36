-- What the cache keeps under each key, and its bound. lib/results/cache.lua makes the keys.
--
-- An item has the ticket at which it was `made`, and the `last` ticket for which it answers. Tickets
-- count microseconds. One with an `output` also has the fields of a hit as `json`, and the `model` that
-- made it. One without says that the last run gave nothing to reuse.
--
-- A key names no model, since admission cannot know which instance will run a task. Instead, an output is given
-- out only while a live worker states the same `model`, and only if it was stored after the last reload.
--
-- Each item expires by itself. The index scores "KEY BYTES" with that time, and the total `cache_bytes`
-- is the sum over the index, so it may count an item that has gone.
local queue = require('lib/queue')
local workers = require('lib/workers')

local cache_store = {}

local call, integer = redis.call, queue.integer

local HEADER = '>ddss'
-- What Redis spends on an item besides its key and value, and how much its allocator may round those up.
local ITEM_BYTES, ROUNDING = 320, 1.25
-- An item that tasks wait for stays so long for them, however short its own time is.
local AWAITED_MS = 10000
local MAX_REMOVALS = 1024

local function key_of(q, key)
  return q.prefix .. 'cache:' .. key
end

local function index_key(q)
  return q.prefix .. 'cache_index'
end

-- An output answers only while a live worker has its model, and only if no reload has taken a step since.
local function is_current(q, item)
  if not q.cache_models then
    q.cache_models, q.reloaded_at = {}, tonumber(call('HGET', q.state, 'reload_at')) or 0
    for _, worker in ipairs(workers.live_with(q, 'model')) do
      q.cache_models[worker[2]] = true
    end
  end
  return q.cache_models[item.model] and item.made >= 1000 * (q.reloaded_at + 1)
end

function cache_store.has(q, key)
  return call('EXISTS', key_of(q, key)) == 1
end

-- The item that answers for a task with this ticket, or nil.
function cache_store.read(q, key, ticket)
  local stored = queue.counted(q, call('GET', key_of(q, key)))
  if stored then
    local made, last, model, json, start = struct.unpack(HEADER, stored)
    local item = { made = made, model = model, json = json, output = model ~= '' and string.sub(stored, start) or nil }
    local is_fresh = ticket <= math.min(last, made + 1000 * q.limits.cache_ttl_ms)
    return is_fresh and (not item.output or is_current(q, item)) and item or nil
  end
end

local function bytes_used(q)
  return q.totals.cache_bytes + (q.total_changes.cache_bytes or 0)
end

-- The most that the cache may ever hold, and what it may hold now. It must not take the room of tasks.
local function bounds(q)
  local maxmemory, used = queue.memory(q)
  local most = q.limits.max_cache_bytes or 0
  if maxmemory == 0 then
    return most, most
  end
  most = math.min(most, maxmemory / 4)
  return most, math.max(0, math.min(most, q.totals.cache_bytes + 0.9 * maxmemory - used))
end

-- Remove the items that expire first, until `bytes` are left at most. Returns whether it got so far.
local function shrink_to(q, bytes)
  q.cache_removals = q.cache_removals or 0
  while bytes_used(q) > bytes and q.cache_removals < MAX_REMOVALS do
    local first = call('ZPOPMIN', index_key(q))
    local key, size = string.match(first[1] or '', '^(%x+) (%d+)$')
    if key and tonumber(first[2]) > q.now then -- Else a newer item may have its key.
      call('UNLINK', key_of(q, key))
    end
    queue.count(q, 'cache_bytes', -(size or bytes_used(q)))
    q.cache_removals = q.cache_removals + 1
  end
  return bytes_used(q) <= bytes
end

local function put(q, key, value, ttl_ms, is_awaited)
  local name, most, for_now = key_of(q, key), bounds(q)
  local bytes = ITEM_BYTES + math.ceil(ROUNDING * (#name + #value))
  local room = (is_awaited and most or for_now) - bytes
  if room < 0 or not shrink_to(q, room) then
    return false
  end
  local expires = integer(q.now + math.max(ttl_ms, is_awaited and AWAITED_MS or 0))
  call('SET', name, value, 'PXAT', expires)
  queue.count(q, 'cache_bytes', bytes * call('ZADD', index_key(q), expires, string.format('%s %d', key, bytes)))
  return true
end

-- Keep what a run has come to. `reuse` has the `model` and the `json` of an output that may answer
-- for others. If tasks wait for an output that cannot be kept, they learn that there is none.
function cache_store.write(q, key, ttl_ms, is_awaited, reuse, output)
  if ttl_ms == 0 and not is_awaited then
    return
  end
  local made, last = q.last_ticket, q.last_ticket + 1000 * ttl_ms
  local is_offered = output and is_current(q, { model = reuse.model, made = made })
  local is_kept = is_offered and put(q, key, struct.pack(HEADER, made, last, reuse.model, reuse.json) .. output, ttl_ms, is_awaited)
  if not is_kept and (is_awaited or not is_offered) then
    put(q, key, struct.pack(HEADER, made, last, '', ''), ttl_ms, is_awaited)
  end
end

-- Forget a page of the items that have expired, and of those that are over the bound. Returns whether more remain.
function cache_store.trim(q)
  local expired = queue.due_in(q, index_key(q), integer(MAX_REMOVALS))
  for _, member in ipairs(expired) do
    queue.count(q, 'cache_bytes', -string.match(member, '%d+$'))
  end
  queue.bulk('ZREM', index_key(q), expired)
  return #expired == MAX_REMOVALS or not shrink_to(q, (select(2, bounds(q))))
end

return cache_store
