-- Admits new tasks. Every way into a queue passes through here.
--
-- Python has already checked the options. This checks what only Redis knows: the queue's limits, and
-- which ids are taken. A refusal changes nothing.
--
-- Only those tasks of an entry that are in the state 'absent' are admitted. So an entry that is sent
-- again, as after a lost reply, admits nothing twice.
local entries = require('lib/entries')
local ids = require('lib/ids')
local payloads = require('lib/payloads')
local queue = require('lib/queue')
local tenants = require('lib/scheduling/tenants')

local admission = {}

local integer = queue.integer

local DIGEST_BYTES = 8
local COLUMNS = { 'ids', 'traceparents', 'envelopes' }

local function quoted(text)
  return "'" .. (#text > 60 and string.gsub(string.sub(text, 1, 60), '[\128-\255]+$', '') .. '...' or text) .. "'"
end

-- Complete an entry that a call has brought, as `NewEntry` in broker/entries.py has written it.
function admission.read(sent, blobs)
  sent.options_json, sent.route.replies, sent.digests = blobs(), blobs(), blobs()
  sent.inputs = payloads.new(blobs(), blobs())
  for _, column in ipairs(COLUMNS) do
    local values = blobs()
    if values ~= '' then
      sent.columns = sent.columns or {}
      sent.columns[column] = values
    end
  end
  return sent
end

local function milliseconds(seconds)
  return math.ceil(1000 * seconds)
end

-- The entry that has been sent, with what an earlier sending has admitted of it.
function admission.open(q, sent)
  local entry = entries.load(q, sent.name)
  if not (entry and entries.has(entry, entries.UNENDED)) then
    entry = entry or entries.create(q, sent.name, sent.total, sent.options_json, sent.route)
    entry.options_json, entry.options = sent.options_json, entries.decode_options(q, sent.options_json)
    entry.route, entry.digests = sent.route, sent.digests ~= '' and sent.digests or nil
    local deadline = entry.options.ttl and math.min(sent.sent_ms or q.now, q.now) + milliseconds(entry.options.ttl)
    entry.deadline = sent.expires_ms and math.min(sent.expires_ms, deadline or math.huge) or deadline
  end
  entry.new_columns = sent.columns
  for column in pairs(sent.columns or {}) do
    entry.columns = entry.columns or {}
    entry.columns[column] = true
  end
  return entry
end

-- Why these options cannot be served at present, or nil.
function admission.fault_of(q, options)
  if q.stored_limits and options.size > q.limits.max_batch_size then
    return 'size ' .. integer(options.size) .. ' is over max_batch_size ' .. integer(q.limits.max_batch_size)
  elseif options.instance and not require('lib/instances').up_since(q, options.instance) then
    return 'instance ' .. quoted(options.instance) .. ' does not serve this queue; `jitney status` lists those that do'
  end
end

-- How many more tasks the queue may hold.
function admission.room(q)
  return q.limits.max_queue_size - q.totals.limited - (q.admitted and q.admitted.all or 0)
end

-- How many more of an entry's tasks may be admitted, why no more, and whether the whole queue is full.
--
-- A tenant's chains at later stages take room from its new ones, so a stage that is behind holds up
-- their producer. Tasks that may be held back take no room from what an outbox delivers, since they
-- may be waiting for just that delivery.
local function room_for(q, entry, wanted, is_delivery)
  local limits, tenant = q.limits, entry.options.tenant
  local room = math.max(0, admission.room(q) + (is_delivery and q.totals.sending or 0))
  local why = room < wanted and 'the queue is full: max_queue_size is ' .. integer(limits.max_queue_size)
  local is_whole_queue = true
  if limits.max_tenant_share < 1 then
    local share = math.max(1, math.floor(limits.max_queue_size * limits.max_tenant_share + 1e-6))
    local used = tenants.total(q, tenant, 'limited') - (is_delivery and tenants.total(q, tenant, 'sending') or 0)
    local own_room = math.max(0, share - used - (q.admitted.by_tenant[tenant] or 0))
    if own_room < room then
      room, is_whole_queue = own_room, false
      why = 'tenant ' .. quoted(tenant) .. ' has filled its share of max_queue_size, ' .. integer(share) .. ' tasks'
    end
  end
  local forwarded = entry.options['then'] and not is_delivery and tenants.total(q, tenant, 'forwarded') or 0
  if forwarded > 0 and room > 0 then
    room = math.max(0, room - forwarded)
    why = 'the chains that are at later stages fill the queue: max_queue_size is ' .. integer(limits.max_queue_size)
  end
  return room, why, is_whole_queue
end

-- Make absent tasks waiting, or delayed.
local function place(q, entry, sent, first, count)
  local options, range = entry.options, entries.select(q, entry, first, count, { absent = true })[1]
  local since = math.min(sent.sent_ms or q.now, q.now) + milliseconds(options.delay or 0)
  range.since = math.max(since, sent.starts_ms or 0)
  range.state = range.since > q.now and 'delayed' or 'waiting'
  entries.store_inputs(q, entry, range, payloads.slice(sent.inputs, first - sent.first, count))
  ids.register(q, entry, range)
  if options.instance then
    entry.instance = require('lib/instances').takes(q, options.instance, range.ticket) and options.instance or nil
  end
  return range
end

local function refuse(outcome, first, count, code, message, is_whole_queue)
  local refusals = outcome.refusals
  refusals[#refusals + 1] = { first = first, count = count, code = code, message = message, is_whole_queue = is_whole_queue }
end

local function admit_neighbours(q, entry, sent, rules, outcome, first, count)
  if count == 0 then
    return
  elseif outcome.fault then
    return refuse(outcome, first, count, 'invalid_task', outcome.fault)
  end
  local admitted = count
  if not rules.is_unlimited then
    local over = q.limits.budget_period and require('lib/usage/budgets').check(q, entry.options.tenant)
    if over then
      return refuse(outcome, first, count, 'over_budget', over.message)
    end
    q.admitted = q.admitted or { all = 0, by_tenant = {} }
    local room, why, is_whole_queue = room_for(q, entry, count, rules.is_delivery)
    local by_tenant, tenant = q.admitted.by_tenant, entry.options.tenant
    admitted = math.min(count, room)
    q.admitted.all, by_tenant[tenant] = q.admitted.all + admitted, (by_tenant[tenant] or 0) + admitted
    if admitted < count then
      refuse(outcome, first + admitted, count - admitted, 'queue_full', why, is_whole_queue)
    end
  end
  if admitted > 0 then
    outcome.admitted[#outcome.admitted + 1] = place(q, entry, sent, first, admitted)
  end
end

local function digest_of(entry, offset)
  return entry.digests and string.sub(entry.digests, DIGEST_BYTES * offset + 1, DIGEST_BYTES * (offset + 1))
end

-- A task that is sent again under its id runs once, and each reply stream that asked hears of it once.
-- It stays admitted whatever has changed since, so the limits are not checked.
local function resend(q, entry, offset, task, outcome)
  local id = ids.of(q, entry, offset)
  if digest_of(entry, offset) ~= digest_of(task.entry, task.offset) then
    return refuse(outcome, offset, 1, 'id_conflict', 'the id ' .. quoted(id) .. ' belongs to a task with another input')
  end
  local replies = require('lib/results/replies')
  for name in string.gmatch(entry.route.replies, '[^ ]+') do
    local is_added = replies.add(q, task, name)
    if is_added == nil then
      local message = 'the id ' .. quoted(id) .. ' has ' .. replies.MAX_BYTES .. ' bytes of reply_to names already'
      return refuse(outcome, offset, 1, 'invalid_task', message)
    elseif is_added then
      task.range = entries.range_at(task.entry, task.offset)
      require('lib/results/results').repeat_to(q, name, task, id)
    end
  end
  entries.select(q, entry, offset, 1, { absent = true })[1].state = 'freed'
end

local function admit_range(q, entry, sent, rules, outcome, first, count)
  local chosen = not rules.takes_over_ids and entries.column(q, entry, 'ids', first, count)
  local known, max_bytes, from = chosen and ids.find_all(q, chosen) or {}, q.limits.max_input_bytes, first
  for offset = first, (next(known) or #sent.inputs.data > max_bytes) and first + count - 1 or -1 do
    local task, bytes = known[offset - first], payloads.length(sent.inputs, offset - sent.first)
    if task or bytes > max_bytes then
      admit_neighbours(q, entry, sent, rules, outcome, from, offset - from)
      from = offset + 1
      if task then
        resend(q, entry, offset, task, outcome)
      else
        local message = 'the input is ' .. bytes .. ' bytes; max_input_bytes is ' .. integer(max_bytes)
        refuse(outcome, offset, 1, 'invalid_task', message .. (q.limits.oversize_advice or ''))
      end
    end
  end
  admit_neighbours(q, entry, sent, rules, outcome, from, first + count - from)
end

-- Admit the absent tasks among those that were sent. Returns the `entry`, the ranges that were
-- `admitted` and are to run, and the `refusals` in order, each with `first`, `count`, `code` and `message`.
--
-- The rules are: `checks_options`, for a producer's own; `is_delivery`, for what comes from an outbox;
-- `is_unlimited`, to ignore max_queue_size and budgets; `takes_over_ids`, to make a new task under an id that is
-- taken; `bypasses_cache`; and `skip`, a count of the first tasks to pass over.
function admission.admit(q, sent, rules)
  local entry = admission.open(q, sent)
  local outcome = { entry = entry, admitted = {}, refusals = {} }
  outcome.fault = rules.checks_options and admission.fault_of(q, entry.options)
  local from, stop, absent = sent.first + (rules.skip or 0), sent.first + payloads.count(sent.inputs), {}
  for _, range in ipairs(entry.ranges) do
    local first, last = math.max(from, range.first), math.min(stop, range.first + range.count)
    absent[#absent + 1] = range.state == 'absent' and first < last and { first, last - first } or nil
  end
  for _, span in ipairs(absent) do
    admit_range(q, entry, sent, rules, outcome, span[1], span[2])
  end
  if q.limits.cache_ttl_ms and not rules.bypasses_cache then
    outcome.admitted = require('lib/results/cache').consult(q, entry, outcome.admitted)
  end
  if sent.receipt_ms and entry.before then
    entry.keep_until = math.max(entry.keep_until or 0, q.now + sent.receipt_ms)
  end
  return outcome
end

-- Send a refusal where the tasks' results would have gone, for a sender that does not wait for an
-- answer. The tasks' ids stay free. A job keeps their `inputs`.
function admission.send_refusal(q, entry, refusal, inputs)
  local routes = require('lib/results/routes')
  local range = { first = refusal.first, count = refusal.count, state = 'absent', refused_inputs = inputs }
  queue.tally(q, refusal.count, 'rejected')
  routes.send(q, entry, range, routes.failure('rejected', refusal.code, refusal.message), refusal.code == 'id_conflict')
end

return admission
