-- Which tasks a pull takes.
--
-- Higher priorities go first, but a lower one with a backlog earns a share of what is served.
-- Within a priority, the tenant that is earliest in virtual time takes a turn. Within a tenant,
-- tickets decide. The work depends on the tasks taken, and not on how many tenants wait.
local backlogs = require('lib/backlogs')
local queue = require('lib/queue')
local taking = require('lib/taking')

local fair_order = {}

local LOWER_SHARE, MAX_TURNS = 0.06, 100
local CLOCK_FIELDS = { 'clock:0', 'clock:1', 'clock:2', 'credit:1', 'credit:2' }
local ENDLESS = math.huge

local function earliest_two(known)
  local first, tag, rival = nil, ENDLESS, ENDLESS
  for index = 1, #known do
    local backlog = known[index]
    if not backlog.is_out then
      if backlog.tag < tag then
        first, tag, rival = backlog, backlog.tag, tag
      elseif backlog.tag < rival then
        rival = backlog.tag
      end
    end
  end
  return first, rival
end

-- A priority's next backlog that has something for this pull, and the tag of its nearest rival.
-- Each turn moves one backlog, so the next two are among the first `turns` + 2 that were stored.
local function front_of(q, pull, level)
  while pull.turns < MAX_TURNS do
    local backlog, rival = earliest_two(backlogs.of_level(q, pull, level, pull.turns + 2))
    if not backlog then
      return nil
    end
    local oldest = backlogs.oldest(q, pull, backlog)
    -- A new lane joins at the clock, which must not bring the tenant's older tasks forward.
    local due = oldest and not backlog.is_moved and backlogs.stored_tag(q, backlog, oldest.scope) or 0
    if oldest and due <= backlog.tag then
      return { backlog = backlog, rival = rival }
    elseif oldest then
      backlogs.move(backlog, due)
    else
      backlog.is_out = true
    end
    pull.turns = pull.turns + 1
  end
end

-- Serve one tenant until its rival is next by more than `quantum`, or `allowance` is used. Returns the
-- size served, and whether the turn has ended at a task of another key than the batch's.
local function take_turn(q, pull, front, quantum, allowance, clocks)
  local backlog, served, met_other_key = front.backlog, 0, false
  local weight, clock = backlogs.weight(q, backlog), clocks[backlog.level]
  local tag, last_tag = math.max(backlog.tag, clock), front.rival + quantum / weight
  local served_at, member = tag, backlogs.oldest(q, pull, backlog)
  while member do
    met_other_key = pull.batch.space > 0 and pull.batch.key ~= member.key
    local room = math.min(pull.room, pull.rooms[pull.instances[member.scope]], allowance - served)
    local in_turn = math.floor(math.max(0, last_tag - tag) * weight / member.size) + 1
    local count = not met_other_key and taking.take(q, pull, backlog, member, math.min(in_turn, math.ceil(room / member.size)))
    if not count or count == 0 then
      break
    end
    served, served_at = served + count * member.size, tag + (count - 1) * member.size / weight
    tag = served_at + backlogs.size_of_oldest(q, pull, backlog) / weight
    local goes_on = tag <= last_tag and served < allowance and pull.room > 0 and not pull.stopped
    member = goes_on and backlogs.oldest(q, pull, backlog)
  end
  clocks[backlog.level] = math.max(clock, math.min(served_at, front.rival))
  backlogs.move(backlog, tag)
  backlog.is_empty = served > 0 and tag == served_at
  backlog.is_out = backlog.is_empty
  return served, met_other_key
end

-- The priority to serve next, the top one that has a backlog, and the size that the first may have.
local function choose_level(fronts, credits)
  local top = fronts[0] and 0 or fronts[1] and 1 or 2
  local level, allowance = top, ENDLESS
  for lower = 2, top + 1, -1 do
    if not fronts[lower] then
      credits[lower] = math.min(credits[lower], 0)
    elseif credits[lower] >= 1 then
      level, allowance = lower, math.floor(credits[lower])
    end
  end
  return level, top, allowance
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

-- Take tasks until the pull's rooms are used. A turn may run `quantum` ahead of the next tenant, so
-- that neighbours in an entry mostly stay together.
function fair_order.take(q, pull, quantum)
  pull.levels, pull.turns, pull.members_read = {}, 0, 0
  taking.find_scopes(q, pull)
  local stored = redis.call('HMGET', q.state, unpack(CLOCK_FIELDS))
  local clocks, credits = {}, {}
  for level = 0, 2 do
    clocks[level], credits[level] = tonumber(stored[level + 1]) or 0, level > 0 and tonumber(stored[level + 3]) or 0
  end

  while pull.room > 0 and not pull.stopped do
    local fronts = fronts_of(q, pull)
    if pull.stopped or not next(fronts) then
      break
    end
    local level, top, allowance = choose_level(fronts, credits)
    local served, met_other_key = take_turn(q, pull, fronts[level], quantum, allowance, clocks)
    credits[top], pull.turns = 0, pull.turns + 1
    settle_credits(fronts, credits, top, level, served)
    if met_other_key then
      local batch_level = pull.batch.level
      settle_credits(fronts, credits, top, batch_level, require('lib/filling').fill(q, pull, clocks[batch_level]))
    end
  end

  backlogs.write_tags(q, pull)
  for index, value in ipairs({ clocks[0], clocks[1], clocks[2], credits[1], credits[2] }) do
    if value ~= (tonumber(stored[index]) or 0) then
      queue.set(q, CLOCK_FIELDS[index], value)
    end
  end
end

return fair_order
