#!lua flags=allow-oom
-- Move a page of results from the outbox for Celery that is due next to an outbox of the caller's own,
-- so that other bridges can deliver the next pages meanwhile. That outbox has the `claim` in its name.
-- It falls due after `lease_ms`, and what is left in it is then claimed like any other page.
--
-- Returns its name and the messages, or nil and -1.
local outboxes = require('lib/results/outboxes')
local queue = require('lib/queue')
local script = require('lib/script')

local MAX_TASKS = 128

local function claim(q, source, args)
  local destination, _, level, tenant = outboxes.read_name(source)
  local name, messages, tasks = outboxes.name_of(destination, level, tenant, args.claim), {}, 0
  local from, to = outboxes.key(q, source), outboxes.key(q, name)
  -- A repeated call must not add a page, or acknowledging that would drop the one that it never saw.
  if redis.call('EXISTS', to) == 1 then
    return nil
  end
  while tasks < MAX_TASKS and not queue.page_is_full(q) do
    local encoded = queue.counted(q, redis.call('LMOVE', from, to, 'LEFT', 'RIGHT'))
    if not encoded then
      break
    end
    local header, data = cmsgpack.unpack(encoded), queue.counted(q, redis.call('LMOVE', from, to, 'LEFT', 'RIGHT'))
    messages[#messages + 1], tasks = outboxes.reply_for(header, data), tasks + header.count
  end
  outboxes.release(q, source, 0, 0)
  outboxes.release(q, name, args.lease_ms, 0)
  return { name, messages }
end

return script.run(KEYS, ARGV, function(q, args)
  local source = outboxes.lease(q, outboxes.CELERY, 0)
  local reply = source and claim(q, source, args) or { false, -1 }
  local _, due = queue.first_of(q.prefix .. 'outboxes:' .. outboxes.CELERY)
  if due and due <= q.now then
    outboxes.wake_bridge(q)
  end
  return reply
end)
