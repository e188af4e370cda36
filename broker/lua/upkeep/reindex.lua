#!lua flags=allow-oom
-- After someone has destroyed the consumer group, nobody holds anything. Put every task of the
-- line that is in no lane and in no worker's hands back in its lane. Once the line is empty,
-- drop what versions 0.1.0 and 0.2.0 may have left in the indexes of its entries and instances.
--
-- Returns 0 if more remain, or -1.
--@include lib/lanes

local from = call('HGET', STATE, 'reindex_from')
if call('XLEN', LINE) == 0 then
  call('UNLINK', BATCH_KEYS, PACKS)
  call('HDEL', STATE, 'packed_rows')
  call('HDEL', INSTANCES, PACKED)
end
if not from then
  return { -1 }
end
for _ = 1, 32 do
  local entry = not page_is_full() and call('XRANGE', LINE, from, '+', 'COUNT', '1')[1]
  if not entry then
    from = page_is_full() and from
    break
  end
  local task = task_of(entry)
  if #call('XPENDING', LINE, GROUP, entry[1], entry[1], 1) == 0 then
    dequeue(task)
    stop_running(task)
    enqueue(task.ticket, task.terms, task.input_bytes)
  end
  from = '(' .. entry[1]
end
if from then
  call('HSET', STATE, 'reindex_from', from)
else
  call('HDEL', STATE, 'reindex_from')
end
commit()
return { from and 0 or -1 }
