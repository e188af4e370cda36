#!lua flags=allow-oom
-- Record a worker's step in a reload, move the reload on, and claim the worker's model version. A
-- worker that may serve also states which model it has, since the cache answers only with outputs of a
-- live model.
--
-- Returns the claim's rival, which is another version that keeps this worker from serving, or nil. Then
-- comes the reload as JSON, if the worker takes part in one.
local queue = require('lib/queue')
local reload = require('lib/reload')
local script = require('lib/script')
local workers = require('lib/workers')

local call = redis.call

-- The live workers' claims. A dead worker's is dropped, so if it returns it claims anew.
local function live_claims(q)
  local claims = {}
  for _, worker in ipairs(call('ZRANGE', q.prefix .. 'leases', '0', '-1')) do
    if workers.is_live(q, worker) then
      claims[worker] = call('HGET', workers.key(q, worker), 'version') or nil
    else
      call('HDEL', workers.key(q, worker), 'version')
    end
  end
  return claims
end

local function set_claim(q, worker, version)
  local key = workers.key(q, worker)
  return version == '' and call('HDEL', key, 'version') or call('HSET', key, 'version', version)
end

-- The name and the version of a worker whose claim differs, or nil.
local function find_rival(claims, worker, version)
  for other, theirs in pairs(claims) do
    if other ~= worker and theirs ~= version and theirs ~= '' and version ~= '' then
      return { workers.short_name(other), theirs }
    end
  end
end

-- Record a claim. An exclusive one is refused if it has a rival, which is returned, and the worker
-- is then left with none. A claim that was granted stands, whoever comes later.
local function claim(q, worker, version, is_exclusive)
  if (call('HGET', workers.key(q, worker), 'version') or '') ~= version then
    local rival = is_exclusive and find_rival(live_claims(q), worker, version)
    set_claim(q, worker, rival and '' or version)
    return rival
  end
end

-- A worker counts until it is reclaimed, since after an outage all leases have run out.
local function live_steps(q, order)
  local steps = {}
  for other, step in pairs(order.workers) do
    steps[other] = call('ZSCORE', q.prefix .. 'leases', other) and step or nil
  end
  return steps
end

local function all_are(steps, names)
  for _, step in pairs(steps) do
    if not string.find(names, step.step, 1, true) then
      return false
    end
  end
  return true
end

-- All claims change at once, so that no worker of the old version can join from here on.
local function begin_switch(q, steps)
  local claims = live_claims(q)
  for other, step in pairs(steps) do
    claims[other] = step.version
  end
  for other, step in pairs(steps) do
    local rival = step.exclusive and find_rival(claims, other, step.version)
    if rival then
      return 'failed', string.format('the worker %s would serve model version %s beside %s with %s, and mixed_versions is refuse',
        workers.short_name(other), step.version, rival[1], rival[2])
    end
  end
  for other, step in pairs(steps) do
    set_claim(q, other, step.version)
  end
  return 'switching'
end

local function next_phase(q, order, worker)
  local own = order.workers[worker]
  if order.phase == 'loading' and own.step == 'failed' then
    return 'failed', 'the worker ' .. workers.short_name(worker) .. ' cannot load the new model: ' .. own.error
  elseif order.phase == 'loading' and all_are(live_steps(q, order), 'loaded') then
    return begin_switch(q, live_steps(q, order))
  elseif order.phase == 'switching' and all_are(live_steps(q, order), 'switched failed') then
    return 'done'
  end
end

return script.run(KEYS, ARGV, function(q, args)
  local worker, state, order = args.worker, args.state, reload.read(q)
  local own = order and order.workers[worker]
  if own then
    local is_news = state.reload == order.id and state.step.step ~= own.step
    own = is_news and state.step or own
    order.workers[worker] = own
    local phase, reason = next_phase(q, order, worker)
    if phase then
      order.phase, order.error = phase, reason
      queue.signal(q, 'heartbeat')
    end
    if phase or is_news then
      reload.write(q, order)
    end
  end

  -- While it switches, a worker still states the version that it is giving up.
  local is_switching = own and own.step == 'loaded' and order.phase == 'switching'
  local rival = not is_switching and claim(q, worker, state.version, state.exclusive)
  if state.identity ~= '' then
    call('HSET', workers.key(q, worker), 'model', rival and '' or state.identity)
  end
  return { rival or false, own and cjson.encode(order) or false }
end)
