"""All that knows Redis: keys, the wire format, and one Lua file for each transition."""
