-- Lets a worker that repeats a round trip, whose reply it has lost, get the answers of the first run.
local receipts = {}

local call = redis.call

local KEPT_MS = '3600000'

-- A receipt has the number of its `round_trip`, and the name of the `call` within that.
-- Returns the answer that was stored under it, or nil.
function receipts.read(q, worker, receipt)
  local known = receipt and call('HMGET', q.prefix .. 'receipts:' .. worker, 'round_trip', receipt.call)
  if known then
    receipt.is_first = known[1] ~= receipt.round_trip
    return not receipt.is_first and known[2] and cmsgpack.unpack(known[2]) or nil
  end
end

-- Store an answer under a receipt that has been read, and return it. A new round trip drops the old.
function receipts.write(q, worker, receipt, answer)
  local key = q.prefix .. 'receipts:' .. worker
  if receipt then
    if receipt.is_first then
      call('DEL', key)
    end
    call('HSET', key, 'round_trip', receipt.round_trip, receipt.call, cmsgpack.pack(answer))
    call('PEXPIRE', key, KEPT_MS)
  end
  return answer
end

return receipts
