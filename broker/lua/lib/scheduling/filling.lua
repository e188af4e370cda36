-- Fills the rest of a batch when the next task in the fair order has another batch key.
--
-- The batch's first task has chosen the key. A tenant may add its tasks with that key, oldest first,
-- from the first LOOK_AHEAD batches' worth of its lanes. But its later tasks join a batch only if its
-- oldest task is in that batch too. So the oldest is never left behind, and no key starves.
--
-- The tenant whose turn it was adds first. Each tenant pays in virtual time for what it adds, and may
-- end at most one batch ahead of the tenant that is next.
--
-- Tests check two bounds on random backlogs:
--   - A task is overtaken by fewer than two batches' worth of each other key of its tenant.
--   - Take two tenants that both have a backlog, and whose tasks cost the same. Their served sizes,
--     each divided by its weight, differ by at most four batches divided by the smaller weight.
local accounts = require('lib/scheduling/accounts')
local backlogs = require('lib/scheduling/backlogs')
local taking = require('lib/scheduling/taking')
local tenants = require('lib/scheduling/tenants')

local filling = {}

local LOOK_AHEAD, MAX_MEMBERS_READ, MAX_TENANTS = 16, 2048, 100

-- Take a tenant's tasks of the batch's key, up to `allowance`. Returns their size.
local function fill_from(q, pull, backlog, allowance)
  local batch, served = pull.batch, 0
  for _, member in ipairs(backlogs.first_members(q, pull, backlog, math.min(LOOK_AHEAD * pull.batch_size, MAX_MEMBERS_READ))) do
    if member.key == batch.key then
      local count = math.min(math.floor(batch.space / member.size), math.ceil((allowance - served) / member.size))
      local may_join = count > 0 and not pull.stopped and pull.instances[member.scope] == ''
      local range = may_join and select(2, taking.range_of(q, backlog, member))
      if range and not range.suspicion then
        served = served + member.size * taking.take(q, pull, backlog, member, count)
      end
      if not member.taken then
        break -- No later task of its key may pass it.
      end
    end
  end
  return served
end

-- Also returns the earliest of their tags.
local function in_order_of_turns(q, pull, level)
  local ordered, earliest, floor = {}, math.huge, pull.clocks[level] - accounts.lead(q)
  for place, backlog in ipairs(backlogs.of_level(q, pull, level, MAX_TENANTS)) do
    if not backlog.is_empty then
      local tag = math.max(backlog.tag, floor)
      local rank = backlog.tenant == pull.batch.last_tenant and -math.huge or tag
      ordered[#ordered + 1] = { backlog = backlog, tag = tag, rank = rank, place = place }
      earliest = math.min(earliest, tag)
    end
  end
  table.sort(ordered, function(one, other) return one.rank < other.rank or one.rank == other.rank and one.place < other.place end)
  return ordered, earliest
end

-- Complete the batch as far as it can be, even past the worker's room. Returns the size taken.
function filling.fill(q, pull)
  local batch, served, read_before = pull.batch, 0, pull.members_read
  local ordered, earliest = in_order_of_turns(q, pull, batch.level)
  for _, turn in ipairs(batch.is_shared and ordered or {}) do
    if pull.stopped or batch.space <= 0 or pull.members_read - read_before >= MAX_MEMBERS_READ then
      break
    end
    local backlog = turn.backlog
    local size_ahead = (turn.tag - earliest) * tenants.weight(q, backlog.tenant) / accounts.cost(q, backlog.tenant, batch.level)
    local oldest = size_ahead < pull.batch_size and backlogs.oldest(q, pull, backlog, true)
    if oldest and (batch.tenants[backlog.tenant] == batch.level or oldest.key == batch.key) then
      local size = fill_from(q, pull, backlog, pull.batch_size - size_ahead)
      if size > 0 then
        backlogs.pay(q, pull, backlog, size)
      end
      served = served + size
    end
  end
  if not pull.stopped then
    batch.space = 0
    pull.stopped = pull.members_read >= MAX_MEMBERS_READ and 'capped' or nil
  end
  return served
end

return filling
