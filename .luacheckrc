-- Redis runs Lua 5.1, and gives scripts these names. broker/redis/scripts.py provides `require`.
std = 'lua51'
read_globals = { 'redis', 'cjson', 'cmsgpack', 'struct', 'KEYS', 'ARGV' }
max_line_length = 140
