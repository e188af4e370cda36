-- Which tasks a pull takes.
--
-- Higher priorities go first. Within a priority, the tenant that is earliest in virtual time takes a
-- turn of one batch. Within a tenant, tickets decide. The work depends on the tasks taken, and not on
-- how many tenants wait.
--
-- Workers give each lower priority its share of their devices' time, from the `spare` room that they
-- keep for it. Where a rate limit is what holds tasks back, they have nothing to share out. So a lower
-- priority with a backlog also earns a share of the size that is pulled.
local backlogs = require('lib/scheduling/backlogs')
local lanes = require('lib/scheduling/lanes')
local queue = require('lib/queue')
local taking = require('lib/scheduling/taking')

local fair_order = {}

local LOWER_SHARE, MAX_TURNS = 0.06, 100
local STORED_FIELDS = { 'clock:0', 'clock:1', 'clock:2', 'credit:1', 'credit:2', 'turn_size' }
local PULLED_AT = { [0] = 'pulled_at:0', 'pulled_at:1', 'pulled_at:2' }
local ENDLESS = math.huge

local function earliest(known)
  local first, tag = nil, ENDLESS
  for index = 1, #known do
    local backlog = known[index]
    if not backlog.is_out and backlog.tag < tag then
      first, tag = backlog, backlog.tag
    end
  end
  return first
end

-- A priority's next backlog that has something for this pull. Each turn moves one backlog, so the
-- next is among the first `turns` + 1 that were stored.
local function front_of(q, pull, level)
  while pull.turns < MAX_TURNS and taking.has_room(pull, level) do
    local backlog = earliest(backlogs.of_level(q, pull, level, pull.turns + 1))
    if not backlog or backlogs.oldest(q, pull, backlog) then
      return backlog
    end
    backlog.is_out, pull.turns = true, pull.turns + 1
  end
end

-- A clock stands at the start of the last turn. Tenants that come and go start before it, so each that
-- leaves moves it on by its part of what it took. Or an endless stream of them would starve the others.
local function advance_clock(q, pull, backlog, start, seconds)
  local level = backlog.level
  local clock = math.max(pull.clocks[level], start)
  pull.clocks[level] = backlog.is_empty and clock + seconds / math.max(1, backlogs.count(q, pull, level)) or clock
  queue.set(q, PULLED_AT[level], queue.integer(q.now))
end

-- Serve one tenant until it has used `allowance` of the worker's room. Returns the size served, and
-- whether the turn has ended at a task of another key than the batch's.
local function take_turn(q, pull, backlog, allowance)
  local served, met_other_key, last_room = 0, false, pull.room - allowance
  local member = backlogs.oldest(q, pull, backlog)
  while member do
    met_other_key = pull.batch.space > 0 and pull.batch.key ~= member.key
    local room = math.min(backlogs.room(pull, backlog.level, member.scope), pull.room - last_room)
    local count = met_other_key and 0 or taking.take(q, pull, backlog, member, math.ceil(room / member.size))
    served = served + count * member.size
    member = count > 0 and pull.room > last_room and not pull.stopped and backlogs.oldest(q, pull, backlog)
  end
  if served > 0 then
    advance_clock(q, pull, backlog, backlogs.pay(q, pull, backlog, served))
  end
  local is_cut_short = pull.stopped == 'capped' and pull.room > last_room and allowance < ENDLESS
  pull.turn = is_cut_short and { tenant = backlog.tenant, level = backlog.level, left = pull.room - last_room } or nil
  return served, met_other_key
end

-- Behind the few tasks of other tenants, a turn is taken whole even if the worker then holds more than it
-- has asked for. So a tenant with a full batch waiting can run in a batch of its own.
local function take_whole_turn(q, pull, backlog, allowance)
  local level, room_before = backlog.level, pull.room
  local spare = pull.spare[level]
  pull.spare[level] = math.max(spare, allowance)
  local served, met_other_key = take_turn(q, pull, backlog, allowance)
  pull.spare[level] = spare - (room_before - pull.room)
  return served, met_other_key
end

-- The priority to serve next, the top one that has a backlog, and for a lower one the size that it is owed.
local function choose_level(fronts, credits)
  local top = fronts[0] and 0 or fronts[1] and 1 or 2
  local level, owed = top, nil
  for lower = 2, top + 1, -1 do
    if not fronts[lower] then
      credits[lower] = math.min(credits[lower], 0)
    elseif credits[lower] >= 1 then
      level, owed = lower, math.floor(credits[lower])
    end
  end
  return level, top, owed
end

local function settle_credits(fronts, credits, top, level, served)
  for lower = top + 1, 2 do
    if fronts[lower] then
      credits[lower] = credits[lower] + served * (LOWER_SHARE - (lower == level and 1 or 0))
    end
  end
end

local function fronts_of(q, pull)
  local fronts = {}
  for level = 0, 2 do
    fronts[level] = front_of(q, pull, level)
  end
  if pull.turns >= MAX_TURNS or next(fronts) and queue.page_is_full(q) then
    pull.stopped = 'capped'
  end
  return fronts
end

local function take_next_turn(q, pull, backlog, owed, turn_size)
  local known = pull.levels[backlog.level]
  if owed or #known == 1 and known.is_whole then
    return take_turn(q, pull, backlog, owed or ENDLESS)
  end
  local follows_others = pull.batch.space > 0 and pull.batch.level == backlog.level and not pull.idle_elsewhere
  return (follows_others and take_whole_turn or take_turn)(q, pull, backlog, turn_size)
end

local function take_turns(q, pull, credits, turn_size)
  if pull.turn then -- An earlier call was capped in the middle of it.
    take_turn(q, pull, backlogs.named(q, pull, pull.turn.level, pull.turn.tenant), pull.turn.left)
  end
  while not pull.stopped do
    local fronts = fronts_of(q, pull)
    if pull.stopped or not next(fronts) then
      break
    end
    local level, top, owed = choose_level(fronts, credits)
    local served, met_other_key = take_next_turn(q, pull, fronts[level], owed, turn_size)
    credits[top], pull.turns = 0, pull.turns + 1
    settle_credits(fronts, credits, top, level, served)
    if met_other_key then
      settle_credits(fronts, credits, top, pull.batch.level, require('lib/scheduling/filling').fill(q, pull))
    end
  end
end

-- The highest priority, but for the lowest of all, of which shared tasks are left for lack of room.
local function first_left(q, pull)
  for level = 0, 1 do
    if backlogs.room(pull, level, '') <= 0 then
      local tenants = redis.call('ZCARD', lanes.turns_key(q, '', level))
        + (q.scopes[lanes.SENDING] and redis.call('ZCARD', lanes.turns_key(q, lanes.SENDING, level)) or 0)
      if tenants > backlogs.count_emptied(pull, level) then
        return level
      end
    end
  end
end

-- Take tasks until the pull's rooms are used, in turns of `turn_size`. Returns what `first_left` does.
function fair_order.take(q, pull, turn_size)
  pull.levels, pull.turns, pull.members_read, pull.clocks = {}, 0, 0, {}
  taking.find_scopes(q, pull)
  local stored, credits = redis.call('HMGET', q.state, unpack(STORED_FIELDS)), {}
  for level = 0, 2 do
    pull.clocks[level], credits[level] = tonumber(stored[level + 1]) or 0, level > 0 and tonumber(stored[level + 3]) or 0
  end
  take_turns(q, pull, credits, turn_size)
  backlogs.write_tags(q, pull)
  for index, value in ipairs({ pull.clocks[0], pull.clocks[1], pull.clocks[2], credits[1], credits[2], turn_size }) do
    if value ~= (tonumber(stored[index]) or 0) then
      queue.set(q, STORED_FIELDS[index], value)
    end
  end
  return (not pull.stopped or pull.stopped == 'capped') and not pull.idle_elsewhere and first_left(q, pull) or nil
end

return fair_order
