-- A queue's last reload: one JSON object in its state, with the order, its phase, and each worker's step.
--
-- The workers that were live when it was ordered take part, and carry it out with no command
-- running. In the phase 'loading', each loads the new model. Once all have, the phase is
-- 'switching', and each ends its old instances. Once all have, it is 'done'. One load that fails
-- makes it 'failed'. A worker that has been taken for dead is not waited for.
local queue = require('lib/queue')

local reload = {}

function reload.read(q)
  local json = redis.call('HGET', q.state, 'reload')
  return json and cjson.decode(json)
end

function reload.write(q, order)
  queue.set(q, 'reload', cjson.encode(order))
  queue.set(q, 'reload_at', queue.integer(q.now))
end

return reload
