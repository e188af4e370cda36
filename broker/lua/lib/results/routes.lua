-- The one way out: sending a range's result wherever its entry says.
--
-- An entry's route may have `replies`; a `job`, with the `row` of its first task; `celery`; or, for a
-- later stage of a chain, its `origin` (a queue and an entry's name), the number of its `stage`,
-- and whether it is `of_job`.
-- A dead letter that is retried has the id that it first had, as `retry_of`.
-- Its options may name the queues of `then` and `notify`.
--
-- A result has a `status`, all its fields as a flat JSON list in `json`, and any `outputs`.
local entries = require('lib/entries')
local outboxes = require('lib/results/outboxes')
local queue = require('lib/queue')
local replies = require('lib/results/replies')

local routes = {}

-- A result that no worker has made. The arguments after `message` are more fields and their values.
function routes.failure(status, code, message, ...)
  return { status = status, json = cjson.encode({ 'status', status, 'code', code, 'error', message, ... }), is_own = true }
end

-- Put a message for a range in an outbox. `columns` names those that its destination needs.
local function send_to(q, destination, entry, range, result, columns)
  local route = entry.route
  local message = {
    name = entry.name, total = entry.count, options_json = entry.options_json,
    route = { origin = route.origin, stage = range.stage or route.stage, of_job = route.job and true or route.of_job },
    first = range.first, count = range.count, json = result.json, outputs = result.outputs,
  }
  for _, column in ipairs(columns) do
    -- The tasks keep their offsets in the next queue, whose entry needs all of its trace contexts at once.
    local part = column == 'traceparents' and { first = 0, count = entry.count } or range
    message[column] = entries.encoded_column(q, entry, column, part.first, part.count)
  end
  outboxes.send(q, destination, entry.options, message)
end

-- Whether a result is the input of another stage.
function routes.goes_on(entry, range, result)
  return result.status == 'ok' and entry.options['then'] and range.state ~= 'forwarded'
end

function routes.hand_over(q, entry, range, result)
  send_to(q, 'stage ' .. entry.options['then'][1], entry, range, result, { 'traceparents' })
end

function routes.with_field(json, name, value)
  return string.sub(json, 1, -2) .. ',"' .. name .. '",' .. cjson.encode(value) .. ']'
end

-- A chain's result names the queue in which it has ended.
function routes.with_queue(result, name)
  local json = routes.with_field(result.json, 'queue', name)
  return { status = result.status, json = json, outputs = result.outputs, names_queue = true }
end

-- Send a final result on its way, and return it as its callers see it. A refusal that `is_conflict`
-- gives no notice, since its id belongs to another task, which goes on.
function routes.send(q, entry, range, result, is_conflict)
  local options, route = entry.options, entry.route
  if route.origin then
    send_to(q, 'result ' .. route.origin.queue, entry, range, routes.with_queue(result, queue.name(q)), {})
    return result
  end
  if range.state == 'forwarded' and not result.names_queue then
    local stage = options['then'][range.stage]
    send_to(q, 'cancel ' .. stage, entry, range, result, {})
    result = routes.with_queue(result, stage)
  elseif options['then'] and not result.names_queue then
    result = routes.with_queue(result, queue.name(q))
  end
  if route.retry_of then
    result = { status = result.status, json = routes.with_field(result.json, 'retry_of', route.retry_of), outputs = result.outputs }
  end
  replies.publish(q, replies.of(entry, range), {
    entry = entry, first = range.first, count = range.count, json = result.json, outputs = result.outputs,
    ids = entries.column(q, entry, 'ids', range.first, range.count),
  })
  if route.job then
    require('lib/jobs/jobs').add_results(q, route.job, route.row + range.first, range.count, result, range)
  end
  if route.celery then
    send_to(q, outboxes.CELERY, entry, range, result, { 'ids', 'envelopes' })
  end
  if options.notify and not is_conflict then
    send_to(q, 'notice ' .. options.notify, entry, range, result, { 'ids', 'traceparents' })
  end
  return result
end

return routes
