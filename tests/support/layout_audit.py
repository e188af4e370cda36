"""Checks that a queue's indexes and totals are what its records imply.

This is the part of support/layout.py that reads a whole queue. It does so in one step, so it may be
used while workers run. It shares no code with the scripts that keep the indexes.
"""

import hashlib
import json
from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec

from jitney.base.options import PRIORITIES, as_bytes, as_text, decode_options

UNSTARTED = {"waiting", "deferred", "held", "delayed", "sharing"}
UNENDED = UNSTARTED | {"running", "forwarded"}
TOTALS = (*sorted(UNENDED), "unfed", "outbox", "limited", "sending", "bytes")

RECORD_AS_JSON = """
local function as_json(record)
  local entry = cmsgpack.unpack(record)
  entry.digests = nil
  for _, range in ipairs(entry.ranges) do
    range.ticket = range.ticket and string.format('%d', range.ticket)
  end
  return cjson.encode(entry)
end
"""
_READ_QUEUE = """
local call, found = redis.call, {}
for _, key in ipairs(call('KEYS', ARGV[1])) do
  local kind, stored, content = string.match(key, '}:([^:]*)'), call('TYPE', key).ok, {}
  if kind == 'entry' then
    content = as_json(call('GET', key))
  elseif kind == 'id' then
    content = call('GET', key)
  elseif kind == 'inputs' then
    for index, inputs in ipairs(call('XRANGE', key, '-', '+')) do
      content[index] = inputs[1]
    end
  elseif kind == 'outbox' then
    for index = 0, call('LLEN', key) - 1, 2 do
      local header = cmsgpack.unpack(call('LINDEX', key, index))
      content[#content + 1] = { header.count - header.delivered, header.bytes }
    end
  elseif kind == 'job' and stored == 'hash' then
    local job = cmsgpack.unpack(call('HGET', key, 'head'))
    local unfed = job.state == 'running' and job.unfed or 0
    content = { job.tenant, unfed, job.retriable or 0, job.paused_until }
  elseif kind == 'job' and string.find(key, ':failed$') then
    content = 0
    for _, run in ipairs(call('LRANGE', key, 0, -1)) do
      content = content + tonumber(string.match(run, '^%d+'))
    end
  elseif kind == 'cache' then
    content = call('STRLEN', key)
  elseif kind == 'state' or kind == 'tenants' or kind == 'cache_leaders' then
    content = call('HGETALL', key)
  elseif stored == 'zset' then
    content = call('ZRANGE', key, 0, -1, 'WITHSCORES')
  elseif stored == 'set' then
    content = call('SMEMBERS', key)
  end
  found[#found + 1] = { key, call('PEXPIRETIME', key), content }
end
local time = call('TIME')
return { time[1] * 1000 + math.floor(time[2] / 1000), found }
"""
_EXPIRING_MS = 1000
"""A result that has less than this left may go at any moment, so it is not looked for."""


class _Key(NamedTuple):
    expires_ms: int
    """-1 for never."""
    content: object


def decode_record(encoded):
    entry = json.loads(as_text(encoded))
    return entry | {"options": decode_options(as_bytes(entry["options_json"]))}


def offsets(stored_range):
    return range(stored_range["first"], stored_range["first"] + stored_range["count"])


def assert_consistent(redis, prefix, pattern):
    now_ms, found = redis.eval(RECORD_AS_JSON + _READ_QUEUE, 0, pattern)
    keys = {as_text(key).removeprefix(prefix): _Key(*rest) for key, *rest in found}
    records = {name: decode_record(one.content) for name, one in _under("entry:", keys).items()}
    implied = _Implied()
    for name, entry in records.items():
        _check_record(name, entry, keys, now_ms)
        implied.add_entry(name, entry)
    for name, outbox in _under("outbox:", keys).items():
        implied.add_outbox(name, outbox.content)
    for name, job in _under("job:", keys).items():
        if ":" not in name:
            implied.add_unfed_rows(as_text(job.content[0]), job.content[1])
            assert keys.get(f"job:{name}:failed", _Key(-1, 0)).content == job.content[2]
    assert _indexes(keys, records) == implied.indexes
    _check_totals(keys, implied)
    _check_turns(keys)
    _check_ids(keys, records)
    _check_usage(keys)
    _check_cache(keys, records)
    _check_dead_letters(keys, now_ms)
    runs = {
        f"{name}.{one.get('run')}" for name, entry in records.items() for one in entry["ranges"]
    }
    assert _under("result:", keys).keys() <= runs


class _Implied:
    """The members of each index, and the totals of the queue and of each tenant."""

    def __init__(self):
        self.indexes = defaultdict(set)
        self.totals, self.tenants = Counter(), defaultdict(Counter)

    def add_entry(self, name, entry):
        for one in entry["ranges"]:
            if "worker" in one:
                self.indexes[f"held:{one['worker']}"].add(name)
            if one["state"] in UNENDED:
                self._index(name, entry, one)
                self._count(entry, one)

    def add_outbox(self, name, messages):
        kind, queue, level, tenant = name.split(" ", 3)
        self.indexes[f"outboxes:{kind} {queue}"].add(name)
        if kind != "celery":
            self.indexes["outboxes"].add(f"{kind} {queue}")
        for count, bytes_of_each in messages:
            self.totals["outbox"] += count
            if kind in ("notice", "celery"):
                self._count_bytes(tenant, level.partition("/")[0], count * bytes_of_each)

    def add_unfed_rows(self, tenant, count):
        self.totals["unfed"] += count
        self.tenants[tenant]["unstarted"] += count

    def _index(self, name, entry, one):
        state, indexes = one["state"], self.indexes
        listed_as = "waiting" if state in ("deferred", "held", "sharing") else state
        since = int(one["stored"]) // 1000 if state == "delayed" else one["since"]
        indexes[f"by_age:{listed_as}"].add(f"{since:013}:{one['ticket']}:{name}")
        if state != "forwarded" or "stored" in one:
            indexes["inputs"].add(f"{one['stored']}-0")
        if "columns" in entry:
            indexes["columns"].add(name)
        if "job" in entry["route"]:
            indexes[f"job:{entry['route']['job']}:open"].add(name)
        if state in ("waiting", "deferred"):
            indexes[_lane_of(entry)].add(_lane_member(name, entry["options"], one))
        if state == "delayed":
            indexes["delayed"].update((f"{name}.{at}", one["since"]) for at in offsets(one))
        for at in offsets(one) if state == "sharing" else ():
            ticket = int(one["ticket"]) + at - one["from"]
            indexes[f"sharing:{_cache_key(entry, at)}"].add(f"{_rank(entry)}:{ticket}:{name}.{at}")
        if "deadline" in entry and state in ("waiting", "deferred", "delayed", "sharing"):
            indexes["timers"].add((f"deadline {name}", entry["deadline"]))

    def _count(self, entry, one):
        options, count, is_limited = entry["options"], one["count"], "job" not in entry["route"]
        own = self.tenants[options.tenant]
        self.totals[one["state"]] += count
        if one["state"] in UNSTARTED:
            own["unstarted"] += count
            for totals in (own, self.totals) if is_limited else ():
                totals.update(limited=count, sending=count * _is_sending(entry))
        elif one["state"] == "forwarded":
            own["forwarded"] += count * is_limited
            level = PRIORITIES.index(options.priority)
            self._count_bytes(options.tenant, level, count * one["bytes"])

    def _count_bytes(self, tenant, level, count):
        self.totals["bytes"] += count
        self.tenants[tenant][f"bytes:{level}"] += count


def _is_sending(entry):
    options, route = entry["options"], entry["route"]
    return bool(options.then or options.notify or "celery" in route) and "origin" not in route


def _rank(entry):
    return 2 * PRIORITIES.index(entry["options"].priority) + _is_sending(entry)


def _cache_key(entry, offset):
    return entry["cache_keys"][40 * offset : 40 * (offset + 1)]


def _lane_of(entry):
    scope = entry.get("instance", "") + "{sending}" * _is_sending(entry)
    return f"lane:{PRIORITIES.index(entry['options'].priority)}:{scope} {entry['options'].tenant}"


def _lane_member(name, options, one):
    last_ticket = int(one["ticket"]) + offsets(one)[-1] - one["from"]
    digest = options.batch_key and hashlib.sha1(as_bytes(options.batch_key)).hexdigest()[:12]
    return f"{last_ticket}:{options.size}:{digest}:{name}"


def _indexes(keys, records):
    """As they are stored, in the form in which `_Implied` has them."""
    indexes = {"columns": set(_under("columns:", keys))}
    for name, (_, content) in keys.items():
        if name.startswith(("lane:", "by_age:", "outboxes", "sharing:")):
            indexes[name] = set(map(as_text, content[::2]))
        elif name.startswith("held:"):
            # The record of a cancelled task may go before its worker's next heartbeat.
            indexes[name] = set(map(as_text, content)) & records.keys()
        elif name == "inputs" or (name.startswith("job:") and name.endswith(":open")):
            indexes[name] = set(map(as_text, content))
        elif name in ("delayed", "timers"):
            times = _table(keys, name).items()
            others = ("job ", "account ", "sharing ")
            indexes[name] = {(one, float(at)) for one, at in times if not one.startswith(others)}
    return {name: members for name, members in indexes.items() if members}


def _check_record(name, entry, keys, now_ms):
    ranges = entry["ranges"]
    assert [at for one in ranges for at in offsets(one)] == [*range(entry["count"])], name
    has_ended = not any(one["state"] in UNENDED for one in ranges)
    expires_ms = keys[f"entry:{name}"].expires_ms
    assert (expires_ms > 0) == has_ended, name
    for one in ranges:
        if one["state"] in UNENDED:
            assert ("worker" in one) == (one["state"] in ("held", "running")), name
        elif one.get("expires", 0) > now_ms + _EXPIRING_MS:
            assert keys[f"result:{name}.{one['run']}"].expires_ms == one["expires"], name
            assert not has_ended or expires_ms >= one["expires"], name


def _check_totals(keys, implied):
    state = _table(keys, "state")
    stored = {name: int(state.get(name, 0)) for name in TOTALS}
    assert stored == {name: implied.totals[name] for name in TOTALS}
    tenants = {name: msgspec.msgpack.decode(one) for name, one in _table(keys, "tenants").items()}
    accounts = {f"account {name}" for name, own in tenants.items() if own.pop("account", None)}
    assert accounts == {one for one in _table(keys, "timers") if one.startswith("account ")}
    tenants = {name: own for name, own in tenants.items() if own}
    assert tenants == {name: dict(+own) for name, own in implied.tenants.items() if +own}


def _check_turns(keys):
    """Pulls find each lane, now or once it is no longer throttled, and meet no empty one."""
    sets = _under("turns:", keys)
    turns = {f"{name} {tenant}" for name in sets for tenant in _table(keys, f"turns:{name}")}
    assert turns <= _under("lane:", keys).keys() <= turns | _table(keys, "throttled").keys()
    scopes = msgspec.msgpack.decode(_table(keys, "state").get("scopes", b"\x80"))
    assert {name.partition(":")[2] for name in sets} <= {"", *scopes}


def _check_ids(keys, records):
    """A chosen id lasts just as long as its task."""
    for task_id, (expires_ms, address) in _under("id:", keys).items():
        name, _, offset = as_text(address).rpartition(".")
        (one,) = (one for one in records[name]["ranges"] if int(offset) in offsets(one))
        assert expires_ms == (-1 if one["state"] in UNENDED else one["expires"]), task_id


def _check_usage(keys):
    """Each day's totals expire, and upkeep will look at each job that waits for a budget."""
    state = _table(keys, "state")
    for day, totals in _under("usage:", keys).items():
        assert totals.expires_ms > 0, day
        assert int(day) >= int(state["first_usage_day"]), day
    jobs = {name: one.content for name, one in _under("job:", keys).items() if ":" not in name}
    paused = {f"job {name}": rows for name, (_, rows, _, *until) in jobs.items() if until}
    assert paused.keys() <= _table(keys, "throttled").keys() | _table(keys, "timers").keys()
    assert sum(paused.values()) == int(state.get("paused_rows", 0))


def _check_cache(keys, records):
    """Each item is counted, and each task that shares has a run to wait for, or a review."""
    index = {tuple(one.split()): float(at) for one, at in _table(keys, "cache_index").items()}
    assert sum(int(size) for _, size in index) == int(_table(keys, "state").get("cache_bytes", 0))
    counted = {(key, at): int(size) for (key, size), at in index.items()}
    for key, (expires_ms, length) in _under("cache:", keys).items():
        assert counted[key, expires_ms] > length, key
    leaders, timers = _table(keys, "cache_leaders"), _table(keys, "timers")
    for field, address in leaders.items():
        name, _, offset = as_text(address).rpartition(".")
        (one,) = (one for one in records[name]["ranges"] if int(offset) in offsets(one))
        assert one["state"] in ("waiting", "deferred", "held", "running"), address
        assert field == f"{_cache_key(records[name], int(offset))}{_rank(records[name])}"
    for key in _under("sharing:", keys):
        for rank in {int(member[0]) for member in _table(keys, f"sharing:{key}")}:
            is_led = any(f"{key}{other}" in leaders for other in (rank, *range(0, rank, 2)))
            assert is_led or f"sharing {key}" in timers, key


def _check_dead_letters(keys, now_ms):
    """Each letter is in every index, and the bytes of each tenant are those of its letters."""
    members, expiries, owners = _table(keys, "dead_letters:by_age").keys(), {}, Counter()
    for kind in "01":
        expiries |= _table(keys, f"dead_letters:by_expiry:{kind}")
    assert members == _table(keys, "dead_letters:by_tenant").keys() == expiries.keys()
    letters = _under("dead_letter:", keys)
    for member in members:
        owner, _, serial, size = member.split()
        owners.update({owner: int(size), "~": int(size)})
        letter, expires_ms = letters.pop(serial, None), int(expiries[member])
        assert letter.expires_ms == expires_ms if letter else expires_ms < now_ms + _EXPIRING_MS
    assert not letters
    assert {name: int(n) for name, n in _table(keys, "dead_letters:bytes").items()} == owners


def _under(start, keys):
    return {name.removeprefix(start): one for name, one in keys.items() if name.startswith(start)}


def _table(keys, name):
    """The fields of a hash, or the scores of a sorted set."""
    flat = keys[name].content if name in keys else []
    return dict(zip(map(as_text, flat[::2]), flat[1::2], strict=True))
