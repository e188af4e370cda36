-- Goes through one of the by_age indexes, a page for each call.
--
-- `status` names the index. The page starts after the member `after`, and the last page ends at the
-- member `last`. The first call passes '' as `last`, and only gets the newest member to use for it.
-- Tasks that arrive later are then left out, so the caller's loop always ends.
--
-- With `has_tenant`, only the entries of the tenant in the first blob are visited.
local entries = require('lib/entries')
local indexes = require('lib/indexes')
local queue = require('lib/queue')

local paging = {}

local MAX_MEMBERS, MAX_TASKS = '100', 512

-- Call `visit` with each entry of the page, and a function that tells which of its ranges were met.
-- It returns how many tasks it has worked on. Returns the next call's `after` and `last`, which are
-- equal at the end.
function paging.visit(q, args, blobs, visit)
  local key, after, tenant = q.prefix .. 'by_age:' .. args.status, args.after, args.has_tenant and blobs()
  if args.last == '' then
    return after, redis.call('ZRANGE', key, '+', '(' .. after, 'BYLEX', 'REV', 'LIMIT', '0', '1')[1] or after
  end
  local members, tasks = redis.call('ZRANGE', key, '(' .. after, '[' .. args.last, 'BYLEX', 'LIMIT', '0', MAX_MEMBERS), 0
  for _, member in ipairs(members) do
    local entry = entries.load(q, select(2, indexes.read_age_member(member)))
    if entry and (not tenant or entry.options.tenant == tenant) then
      tasks = tasks + visit(entry, function(range)
        return indexes.LISTED_AS[range.state] == args.status and indexes.age_member(entry, range) == member
      end)
    end
    after = member
    if tasks >= MAX_TASKS or queue.page_is_full(q) then
      break
    end
  end
  return members[1] and after or args.last, args.last
end

return paging
