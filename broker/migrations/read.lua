#!lua flags=no-writes
-- Read the first entries of the stream whose key is the blob. They may be large, and reading one copies
-- it, so they are read one at a time until the page is full.
local queue = require('lib/queue')
local script = require('lib/script')

return script.run(KEYS, ARGV, function(q, _, blobs)
  local key, page, from = blobs(), {}, '-'
  while not queue.page_is_full(q) do
    local entry = redis.call('XRANGE', key, from, '+', 'COUNT', '1')[1]
    if not entry then
      break
    end
    for _, text in ipairs(entry[2]) do
      queue.counted(q, text)
    end
    page[#page + 1], from, q.entries_read = entry, '(' .. entry[1], q.entries_read + 1
  end
  return page
end, true)
