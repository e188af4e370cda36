-- Entries and their ranges. docs/architecture.md explains them.
--
-- An entry has a `name`, a `count` of tasks, its `options`, its `route` and its `ranges`, which cover
-- the offsets from 0 in order. It may have a `deadline`, the `instance` that it is pinned to, the
-- `digests` of its inputs, its `cache_keys`, the names of its `columns`, and a time to `keep_until` as a receipt.
--
-- A range has `first`, `count` and `state`. Until it ends it also has:
--   from, ticket, stored   the offset with which its inputs begin, the ticket of that offset, and
--                          the id of those inputs in the stream. Once forwarded, only a job's rows have inputs;
--   since                  the time from which it may start;
--   attempts, suspicion    the attempts spent, and 1 or 2 if it was near so many crashes;
--   worker, purged         who holds it, and whether it ends as cancelled if it is handed back;
--   replies, epoch         reply streams besides the entry's, and how often its chunks have restarted;
--   stage, bytes           once forwarded: how far its chain has got, and the bytes of each task there;
--   versions               and the model versions of its stages so far, where those refuse to mix.
-- An ended range has a `status`, the time at which it `expires`, and the offset of the `run` of results
-- that it is stored in. If it was cancelled while held, it keeps its `worker` until that has let go.
local payloads = require('lib/payloads')
local queue = require('lib/queue')

local entries = {}

local call = redis.call

local LEVELS = { high = 0, normal = 1, low = 2 }

entries.UNSTARTED = { waiting = true, deferred = true, held = true, delayed = true, sharing = true }
entries.UNENDED = { waiting = true, deferred = true, held = true, delayed = true, sharing = true, running = true, forwarded = true }
-- The states in which Redis ends a range at its deadline. Only its worker knows whether a held one has started.
entries.EXPIRING = { waiting = true, deferred = true, delayed = true, sharing = true }
-- The states in which a range is in its lane.
entries.IN_LANE = { waiting = true, deferred = true }

-- Options leave out what has its default. The defaults that scripts need are filled in here.
function entries.decode_options(q, json)
  local options = q.options[json]
  if not options then
    options = cjson.decode(json)
    options.tenant, options.size = options.tenant or '', options.size or 1
    options.level = LEVELS[options.priority or 'normal']
    q.options[json] = options
  end
  return options
end

function entries.key(q, name)
  return q.prefix .. 'entry:' .. name
end

function entries.decode(q, name, record)
  local entry = cmsgpack.unpack(record)
  entry.name, entry.options = name, entries.decode_options(q, entry.options_json)
  return entry
end

function entries.encode(entry)
  return cmsgpack.pack({
    options_json = entry.options_json, route = entry.route, count = entry.count, ranges = entry.ranges,
    deadline = entry.deadline, instance = entry.instance, digests = entry.digests, columns = entry.columns,
    keep_until = entry.keep_until, cache_keys = entry.cache_keys,
  })
end

-- An entry costs by its ranges, of which retries make one for each task. So each four count as an entry.
function entries.load(q, name)
  if q.entries[name] == nil then
    local record = call('GET', entries.key(q, name))
    local entry = record and entries.decode(q, name, record)
    q.entries[name], q.entries_read = entry, q.entries_read + (entry and math.ceil(#entry.ranges / 4) or 1)
  end
  return q.entries[name] or nil
end

-- An entry whose tasks are all absent. It is stored once one of its ranges has been selected.
function entries.create(q, name, count, options_json, route)
  q.entries[name] = {
    name = name, count = count, route = route, ranges = { { first = 0, count = count, state = 'absent' } },
    options_json = options_json, options = entries.decode_options(q, options_json),
  }
  return q.entries[name]
end

local function copy_of(range)
  return {
    first = range.first, count = range.count, state = range.state, from = range.from, ticket = range.ticket,
    stored = range.stored, since = range.since, worker = range.worker, bytes = range.bytes,
  }
end

-- Have the entry stored when the script ends. This must come before any change to it, since it notes
-- what the entry was `before`, for lib/indexes.lua.
function entries.touch(q, entry)
  if not entry.before then
    local ranges = { copy_of(entry.ranges[1]) }
    for index = 2, #entry.ranges do
      ranges[index] = copy_of(entry.ranges[index])
    end
    entry.before = { name = entry.name, options = entry.options, route = entry.route, instance = entry.instance, ranges = ranges }
    q.changed_entries[#q.changed_entries + 1] = entry
  end
end

local function split(ranges, index, offset)
  local left = ranges[index]
  local right = copy_of(left)
  for field, value in pairs(left) do
    right[field] = value
  end
  right.first, right.count, left.count = offset, left.first + left.count - offset, offset - left.first
  table.insert(ranges, index + 1, right)
end

-- The ranges within `count` tasks from `first` that are `wanted`, for the caller to change. Those that
-- reach further are split. `wanted` is a set of states, or a function of a range.
function entries.select(q, entry, first, count, wanted)
  local ranges, selected, stop, index = entry.ranges, {}, first + count, 1
  local is_function = type(wanted) == 'function'
  while ranges[index] and ranges[index].first < stop do
    local range = ranges[index]
    if range.first + range.count > first and (is_function and wanted(range) or not is_function and wanted[range.state]) then
      entries.touch(q, entry)
      if range.first < first then
        split(ranges, index, first)
      else
        if range.first + range.count > stop then
          split(ranges, index, stop)
        end
        selected[#selected + 1] = range
      end
    end
    index = index + 1
  end
  return selected
end

function entries.select_all(q, entry, wanted)
  return entries.select(q, entry, 0, entry.count, wanted)
end

function entries.range_at(entry, offset)
  for _, range in ipairs(entry.ranges) do
    if offset < range.first + range.count then
      return range
    end
  end
end

function entries.has(entry, states)
  local ranges = entry.ranges
  for index = 1, #ranges do
    if states[ranges[index].state] then
      return true
    end
  end
  return false
end

-- Drop all that a range has but its tasks, and give it these fields.
function entries.reset(range, fields)
  fields.first, fields.count = range.first, range.count
  for field in pairs(range) do
    range[field] = nil
  end
  for field, value in pairs(fields) do
    range[field] = value
  end
end

local function has_all_of(range, other)
  for field, value in pairs(other) do
    if range[field] ~= value and field ~= 'first' and field ~= 'count' then
      return false
    end
  end
  return true
end

-- Join neighbours that have become equal.
function entries.join_ranges(entry)
  if not entry.ranges[2] then
    return
  end
  local joined, last = {}, nil
  for _, range in ipairs(entry.ranges) do
    if last and last.state == range.state and has_all_of(last, range) and has_all_of(range, last) then
      last.count = last.count + range.count
    else
      joined[#joined + 1], last = range, range
    end
  end
  entry.ranges = joined
end

function entries.ticket_of(range, offset)
  return range.ticket + offset - range.from
end

-- The id that jitney makes for a task. Its chunks and results are stored under it, whatever its id is.
function entries.address(entry, offset)
  return string.format('%s.%d', entry.name, offset)
end

-- Store inputs for a range that has been selected, and give it new tickets, which put it at the back of
-- its lane. They count as having been there before, so they are deleted if the range ends in this script.
function entries.store_inputs(q, entry, range, inputs)
  range.from, range.ticket = range.first, queue.take_tickets(q, range.count)
  range.stored = queue.integer(range.ticket)
  call('XADD', q.prefix .. 'inputs', range.stored, 'offsets', inputs.offsets, 'data', inputs.data)
  q.inputs[range.stored] = inputs
  table.insert(entry.before.ranges, { state = 'absent', count = 0, stored = range.stored })
end

-- The inputs that were stored together with a range's, or nil if Redis has lost them.
function entries.stored_inputs(q, range)
  if not q.inputs[range.stored] then
    local found = call('XRANGE', q.prefix .. 'inputs', range.stored, range.stored)[1]
    q.inputs[range.stored] = found and payloads.new(found[2][2], queue.counted(q, found[2][4]))
  end
  return q.inputs[range.stored]
end

-- The inputs of some of a range's tasks, or nil.
function entries.inputs(q, range, first, count)
  local stored = entries.stored_inputs(q, range)
  return stored and payloads.slice(stored, first - range.from, count)
end

-- A part of the column 'ids', 'traceparents' or 'envelopes', or nil if the entry has no such column.
function entries.column(q, entry, column, first, count)
  if not (entry.columns and entry.columns[column]) then
    return nil
  end
  entry.read_columns = entry.read_columns or {}
  if not entry.read_columns[column] then
    local stored = entry.new_columns and entry.new_columns[column]
      or queue.counted(q, call('HGET', q.prefix .. 'columns:' .. entry.name, column))
    entry.read_columns[column] = stored and payloads.decode(stored) or payloads.empty(entry.count)
  end
  return payloads.slice(entry.read_columns[column], first, count)
end

-- The same as one string, which is empty if there is no such column.
function entries.encoded_column(q, entry, column, first, count)
  local part = entries.column(q, entry, column, first, count)
  return part and payloads.encode(part) or ''
end

return entries
