-- The tenants of one scope and priority, in the order of their turns, for the length of a pull.
--
-- Only the first few are read, and changes are kept here until close_rotas. So a turn costs
-- Redis one read of its lane, and a pull through many tenants little more than a pull from one.

local rotas = {}

local function write_rota(rota)
  local moved, gone = {}, {}
  for tenant, tag in pairs(rota.changed) do
    if tag then
      moved[#moved + 1] = tag
      moved[#moved + 1] = tenant
    else
      gone[#gone + 1] = tenant
    end
  end
  bulk('ZADD', rota.key, moved)
  bulk('ZREM', rota.key, gone)
  if rota.emptied[1] then
    call('DEL', unpack(rota.emptied))
  end
  rota.changed, rota.emptied = {}, {}
end

local function read_rota(rota, count)
  local flat, tenants, tags = call('ZRANGE', rota.key, 0, count - 1, 'WITHSCORES'), {}, {}
  for index = 1, #flat / 2 do
    tenants[index], tags[index] = flat[2 * index - 1], flat[2 * index] + 0
  end
  rota.tenants, rota.tags, rota.count, rota.whole = tenants, tags, count, #tenants < count
end

-- Its lists `tenants` and `tags` start with the next two, if there are so many.
local function rota_of(scope, level, most_turns)
  local key = tenants_key(scope, level)
  local rota = rotas[key]
  if not rota then
    rota = { key = key, changed = {}, emptied = {} }
    rotas[key] = rota
    read_rota(rota, math.min(most_turns + 1, 9))
  elseif not rota.whole and not rota.tenants[2] then
    write_rota(rota)
    read_rota(rota, math.min(most_turns + 1, 8 * rota.count))
  end
  return rota
end

-- Give a tenant its next turn at `tag`, or, with `emptied_lane`, no further one.
local function end_turn(rota, tenant, tag, emptied_lane)
  local tenants, tags = rota.tenants, rota.tags
  for index = 1, #tenants do
    if tenants[index] == tenant then
      table.remove(tenants, index)
      table.remove(tags, index)
      break
    end
  end
  rota.changed[tenant] = not emptied_lane and tag
  if emptied_lane then
    rota.emptied[#rota.emptied + 1] = emptied_lane
    return
  end
  local before = #tenants
  while before > 0 and (tags[before] > tag or tags[before] == tag and tenants[before] > tenant) do
    before = before - 1
  end
  if before < #tenants or rota.whole then -- Otherwise unread tenants may come first.
    table.insert(tenants, before + 1, tenant)
    table.insert(tags, before + 1, tag)
  end
end

local function close_rotas()
  for _, rota in pairs(rotas) do
    if next(rota.changed) then
      write_rota(rota)
    end
  end
  rotas = {}
end
