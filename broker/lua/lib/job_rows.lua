-- A job's rows on their way through the line.
--
-- They are fed as the rows of a `map` are admitted, and end as those do: their results go to a reply
-- stream, from which they are collected. So no other script needs to know of jobs.
-- Rows that are fed together have the ids "JOB.FIRST/0", "JOB.FIRST/1" and so on, and the hash
-- job:ID:fed counts under FIRST those of them whose results have yet to be collected.
--@include lib/job_store
--@include lib/packing
--@include lib/cancelling

local job_rows = {}
--@private

-- Like a client's, this stream takes results only while it exists, which is while any job is active.
local REPLY = '{open}jobs'
local RESULTS = reply_key(REPLY)
-- The most packs and tasks that one script feeds or cancels.
local MOST_ENTRIES = 128

function job_rows.keep_stream(is_needed)
  if not is_needed then
    call('UNLINK', RESULTS)
  elseif call('EXISTS', RESULTS) == 0 then
    call('XADD', RESULTS, 'MAXLEN', '0', '*', '', '')
  else
    call('PERSIST', RESULTS) -- A worker of version 0.1.0 may have left an expiry on it.
  end
end

local function first_id(job_id, first)
  return job_id .. '.' .. first .. '/0'
end

-- Store the results of neighbouring rows, and free their other copy. Returns their job, if it runs.
local function collect_run(id, json, lengths, outputs)
  local job_id, first, offset = string.match(id, '^(%w+)%.(%d+)/(%d+)$')
  if not job_id then -- It is a dead letter that was sent again, under a new id.
    return nil
  end
  drop_ended_record(id)
  if call('PTTL', pack_key(first_id(job_id, first))) >= 0 then
    call('UNLINK', pack_key(first_id(job_id, first)))
  end
  local job, count = jobs.read(job_id), #cjson.decode(lengths)
  if not (job and job.state == 'running') then
    return nil
  end
  local own = jobs.is_ok(json) and #outputs or #json
  local fault = jobs.why_too_large(job, 'output', own, own)
  if fault then
    return jobs.finish(job, 'cancelled', fault)
  end
  jobs.add_results(job, first + offset, count, json, lengths, outputs)
  job.fed, job.output_bytes = job.fed - count, job.output_bytes + own
  if call('HINCRBY', jobs.key(job_id, 'fed'), first, -count) <= 0 then
    call('HDEL', jobs.key(job_id, 'fed'), first)
  end
  return job
end

function job_rows.uncollected()
  return call('XLEN', RESULTS)
end

-- Returns the running jobs that have got results, by id.
-- lib/store.lua describes the two kinds of entry.
function job_rows.collect()
  local grown, read, runs = {}, {}, 0
  local waiting = job_rows.uncollected()
  while #read < waiting and runs < MOST_ENTRIES and not page_is_full() do
    local entry = call('XRANGE', RESULTS, read[1] and '(' .. read[#read] or '-', '+', 'COUNT', '1')[1]
    local flat = entry[2]
    for at = 3, #flat, 2 do
      local lengths = flat[2] ~= '' and flat[2] or '[' .. #flat[at + 1] .. ']'
      local job = collect_run(flat[at], flat[1], lengths, counted(flat[at + 1]))
      if job then
        grown[job.id] = job
      end
      runs = runs + 1
    end
    read[#read + 1] = entry[1]
  end
  bulk('XDEL', RESULTS, read)
  return grown
end

local entries = 0
function job_rows.has_done_enough()
  return entries >= MOST_ENTRIES or page_is_full()
end

-- Feed the page's next rows as a pack, or else one as a task. Returns how many, their bytes, and any ticket.
local function feed_entry(job, terms, page, start)
  local lengths, offset = page.lengths, job.offset
  local count = rows_that_fit(math.min(rows_in_a_pack(terms), #lengths - offset), function(index)
    return lengths[offset + index + 1]
  end)
  count = math.max(count, 1)
  local own, bytes = { unpack(lengths, offset + 1, offset + count) }, 0
  for index = 1, count do
    bytes = bytes + own[index]
  end
  if count == 1 and bytes > limits.max_input_bytes then
    local message = 'the input is ' .. bytes .. ' bytes; max_input_bytes is ' .. integer(limits.max_input_bytes)
    jobs.add_results(job, page.first + offset, 1, refusal('rejected', 'invalid_task', message).json, '[0]', '')
    call('HINCRBY', STATE, 'ended', 1)
    return count, bytes
  end
  local first, input = integer(page.first + offset), string.sub(page.text, start, start + bytes - 1)
  local id = first_id(job.id, first)
  call('HSET', jobs.key(job.id, 'fed'), first, count)
  job.fed = job.fed + count
  if count > 1 then
    return count, bytes, place_pack(id, REPLY, terms, count, cjson.encode(own) .. '\n' .. input)
  end
  local ticket = next_ticket()
  create_record(id, '', REPLY, ticket, terms)
  place(ticket, terms, body_of(cjson.encode(terms), id, input), bytes)
  if terms[THEN] then
    local route = routes.of(terms)
    route.of_job = true
    routes.write(id, route)
  end
  count_unstarted(job.tenant, 1)
  return count, bytes, ticket
end

local function feed_from_page(job, terms, page)
  local start = page.start
  for index = 1, job.offset do
    start = start + page.lengths[index]
  end
  repeat
    local count, bytes, ticket = feed_entry(job, terms, page, start)
    start, entries, job.portion_ticket = start + bytes, entries + 1, job.portion_ticket or ticket
    job.offset, job.unfed, job.owed = job.offset + count, job.unfed - count, job.owed - count
  until job.offset == #page.lengths or job.owed <= 0 or entries >= MOST_ENTRIES
  if job.offset == #page.lengths then
    jobs.drop_page(job, page)
    job.offset = 0
  end
end

-- A job is owed another portion once its lane has moved on to the last one. So a pull always finds a
-- whole portion, and the jobs of one lane take turns. Rows that wait to be retried leave the lane too,
-- as do those at later stages of a chain, so all these are bounded by what the fleet could be working on.
local function is_owed_more(job)
  local head = call('ZRANGE', lane_key(PACKED, job.terms[PRIORITY], job.tenant), 0, 0)[1]
  return not (head and job.portion_ticket and string.sub(head, 1, 16) <= job.portion_ticket)
    and job.fed < (call('HLEN', INSTANCES) + 2) * math.max(4096, 4 * limits.max_batch_size)
end

-- Feed what a running job is owed. A portion is of the size `room`, and at least a batch.
-- Returns whether it has changed.
function job_rows.feed(job, room)
  if job.unfed > 0 and job.owed <= 0 and is_owed_more(job) then
    job.owed, job.portion_ticket = math.ceil(math.max(room, limits.max_batch_size) / job.terms[SIZE]), nil
  end
  if job.unfed == 0 or job.owed <= 0 then
    return false
  end
  -- Even a single row is aimed as packs are, since is_owed_more looks for it in their lane.
  local terms = { unpack(job.terms) }
  terms[SINCE], terms[INSTANCE] = now, PACKED
  set_optional_term(terms, NOTIFY, nil) -- It is for the job as a whole.
  repeat
    local page = jobs.first_page(job)
    if not page then
      jobs.finish(job, 'cancelled', "Redis has lost the job's inputs; see that its maxmemory-policy is noeviction")
      return false
    end
    counted(page.text)
    feed_from_page(job, terms, page)
  until job.unfed == 0 or job.owed <= 0 or job_rows.has_done_enough()
  return true
end

local function cancel_fed(id)
  local _, ticket = find_row(id)
  local pack, ids = ticket and read_pack(ticket), {}
  for first, after in string.gmatch(pack and pack.states or '', '()[wr]+()') do
    cancel_rows(ticket, pack, first - 1, after - first)
  end
  for offset = 0, routes.read(id) and 0 or MOST_ROWS - 1 do -- A row with `then` is fed alone.
    ids[offset + 1] = row_id(id, offset)
  end
  for index, record in pairs(read_records(ids)) do
    if record.ticket then
      cancel_task(record.ticket, ids[index], find_task(record.ticket), record)
      entries = entries + 1
    end
  end
  entries = entries + 4
end

-- Cancel the rows that a job which has ended still has in line. Returns whether that was all.
function job_rows.cancel(job_id)
  local key = jobs.key(job_id, 'fed')
  for _, first in ipairs(call('HRANDFIELD', key, MOST_ENTRIES)) do
    if job_rows.has_done_enough() then
      break
    end
    cancel_fed(first_id(job_id, first))
    call('HDEL', key, first)
  end
  return call('EXISTS', key) == 0
end
