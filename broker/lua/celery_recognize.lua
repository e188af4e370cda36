#!lua flags=no-writes
-- Tell which tasks came from Celery.
--
-- ARGV: the bridge's reply name, then the ids.
-- Returns the ids of those that did.

local found = {}
for at = 2, #ARGV do
  local record = call('GET', record_key(ARGV[at]))
  if record and string.find(select(3, cmsgpack.unpack_limit(record, 2)), ARGV[1], 1, true) then
    found[#found + 1] = ARGV[at]
  end
end
return found
