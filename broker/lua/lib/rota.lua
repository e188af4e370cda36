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

-- The lists run backwards, since Lua takes from the end of a list at no cost.
local function read_rota(rota, count)
  local flat, tenants, tags = call('ZRANGE', rota.key, 0, count - 1, 'WITHSCORES'), {}, {}
  local length = #flat / 2
  for index = 1, length do
    local at = 2 * (length - index)
    tenants[index], tags[index] = flat[at + 1], flat[at + 2] + 0
  end
  rota.tenants, rota.tags, rota.length, rota.count, rota.whole = tenants, tags, length, count, length < count
end

-- Its lists `tenants` and `tags` end, at `length`, with the next two, if there are so many.
-- To read further, it first writes what has changed.
local function rota_of(scope, level, most_turns)
  local name = scope == '' and level or tenants_key(scope, level)
  local rota = rotas[name]
  if not rota then
    rota = { key = tenants_key(scope, level), changed = {}, emptied = {} }
    rotas[name] = rota
    read_rota(rota, math.min(most_turns + 1, 9))
  elseif rota.length < 2 and not rota.whole then
    write_rota(rota)
    read_rota(rota, math.min(most_turns + 1, 8 * rota.count))
  end
  return rota
end

-- Give a tenant its next turn at `tag`, or, with `emptied_lane`, no further one.
local function end_turn(rota, tenant, tag, emptied_lane)
  local tenants, tags = rota.tenants, rota.tags
  for index = rota.length, 1, -1 do
    if tenants[index] == tenant then
      table.remove(tenants, index)
      table.remove(tags, index)
      rota.length = rota.length - 1
      break
    end
  end
  rota.changed[tenant] = not emptied_lane and tag
  if emptied_lane then
    rota.emptied[#rota.emptied + 1] = emptied_lane
    return
  end
  local at = 1
  while at <= rota.length and (tags[at] > tag or tags[at] == tag and tenants[at] > tenant) do
    at = at + 1
  end
  if at > 1 or rota.whole then -- Otherwise unread tenants may come first.
    table.insert(tenants, at, tenant)
    table.insert(tags, at, tag)
    rota.length = rota.length + 1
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
