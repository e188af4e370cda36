"""All that the tests know of how a queue is stored in Redis.

A test uses the broker's Python interface and the public streams wherever it can. Where it must look
inside, or move a time that Redis keeps, it asks `Inside`. So a new key layout changes this module.
tests/test_private_keys.py keeps it so.
"""

import contextlib
import hashlib
import json
import math
import re
import time
from dataclasses import dataclass

import msgspec

from jitney.base.options import as_bytes, as_text
from jitney.base.values import codec
from jitney.broker import entries
from jitney.broker.keys import LAYOUT
from jitney.broker.payloads import Payloads
from jitney.broker.redis import calls, scripts

from . import layout_audit
from .layout_audit import RECORD_AS_JSON, TOTALS, UNENDED, decode_record, offsets

PAGE_BYTES = calls.MAX_BYTES
"""A script takes no further input or output once it has copied this much."""
MAX_TASKS_PER_CALL = calls.MAX_TASKS
MAX_TASKS_PER_ENTRY = entries.MAX_ENTRY_TASKS
MAX_ENTRIES_PER_PULL = 256
MAX_JOB_ROWS_UNDER_WAY = 8192
MAX_JOB_ROWS_PER_READ = 4096
CURRENT_LAYOUT = LAYOUT

RATE_LIMIT_KEYS = ("throttled", "buckets", "held")
"""What a rate limit leaves until its tokens are back, and its workers have been reclaimed."""

_KEYS_AT_REST = {"state", "tasks", "signals", "inputs", "tenant_settings", "dead_letters"}
_KEYS_AT_REST |= {"leases", "worker", "receipts", "idle", "instances", "held"}
_KEYS_AT_REST |= {"entry", "id", "result", "results", "chunks", "job", "jobs", "celery"}
_KEYS_AT_REST |= {"neighbours", "received", "tenants", "timers", "usage", "cache", "cache_index"}
_KEYS_AT_REST |= {"dead_letter"}
_READ_RECORDS = """
local records = {}
for index, key in ipairs(KEYS) do
  local record = redis.call('GET', key)
  records[index] = record and as_json(record)
end
return records
"""
_COPY_FIRST_TASK = """
local entry = cmsgpack.unpack(redis.call('GET', KEYS[1]))
for _, range in ipairs(entry.ranges) do
  if range.stored then
    range.count, entry.ranges = 1, { range }
    return redis.call('SET', KEYS[2], cmsgpack.pack(entry))
  end
end
"""
_ZERO_SCORES = """#!lua flags=allow-oom
redis.call('ZUNIONSTORE', KEYS[1], 1, KEYS[1], 'WEIGHTS', 0)
"""
_SET_FIELD = """
local entry = cmsgpack.unpack(redis.call('GET', KEYS[1]))
entry[ARGV[1]] = tonumber(ARGV[2])
redis.call('SET', KEYS[1], cmsgpack.pack(entry), 'KEEPTTL')
"""

_ZINCRBY_WHEN_FULL = "#!lua flags=allow-oom\nredis.call('ZINCRBY', KEYS[1], ARGV[1], ARGV[2])"


@dataclass
class Work:
    """What Redis did during a block. The commands that scripts run count too."""

    commands: int = 0
    inbox_entries_read: int = 0
    tenant_pages_read: int = 0
    whole_tables_read: int = 0


class Inside:
    """One queue's private keys, under names that say what they mean."""

    def __init__(self, redis, queue="q"):
        self._redis = redis
        self._prefix = f"jitney:{{{queue}}}:"
        self._pattern = re.sub(r"([*?[\]\\])", r"\\\1", self._prefix) + "*"

    # What is left behind

    def key_names(self):
        """Their names are those of one layout, so a test only asks whether there are any."""
        return {as_text(key).removeprefix(self._prefix) for key in self._redis.keys(self._pattern)}

    def snapshot(self):
        """All that is stored, to be compared with another snapshot."""
        return {name: self._redis.dump(self._key(name)) for name in self.key_names()}

    def assert_consistent(self):
        """All that is derived from the entries' records agrees with them. Workers may run."""
        layout_audit.assert_consistent(self._redis, self._prefix, self._pattern)

    def assert_at_rest(self, but_for=()):
        """No worker holds a task, and no task or tenant has left anything that will not expire."""
        assert not {name: count for name in TOTALS if (count := self._total(name))}
        assert self._redis.xlen(self._key("inputs")) == 0
        tenants = map(msgspec.msgpack.decode, self._redis.hvals(self._key("tenants")))
        assert all(own.keys() == {"account"} for own in tenants)
        assert all(
            one.startswith(b"account ") for one in self._redis.zrange(self._key("timers"), 0, -1)
        )
        stray = {name.partition(":")[0] for name in self.key_names()} - _KEYS_AT_REST - {*but_for}
        assert not stray, stray

    def stored_for_tasks(self):
        """The keys that keep the ids, states and results of tasks. Mere receipts are left out."""
        records = {f"entry:{name}" for name, entry in self._entries() if self._known_ranges(entry)}
        return records | self._names_starting("id:", "result:", "columns:")

    def stored_receipts(self):
        """What is kept of entries whose tasks are gone, so that a resend admits nothing."""
        return self._names_starting("entry:") - self.stored_for_tasks()

    def stored_for_readers(self):
        """The reply streams, and the chunks of streaming tasks."""
        return self._names_starting("results", "chunks")

    def stored_for_chunks(self):
        return self._names_starting("chunks:")

    def stored_for_dead_letters(self):
        return self._names_starting("dead")

    def memory_of_dead_letters(self):
        """What Redis says that they take, with their indexes."""
        keys = map(self._key, self.stored_for_dead_letters())
        return sum(self._redis.memory_usage(key, samples=0) for key in keys)

    def stored_for_the_cache(self):
        return self._names_starting("cache", "sharing:")

    def cache_memory(self):
        """What Redis says that it spends on the cache's results and their index."""
        with self._redis.pipeline(transaction=False) as pipeline:
            for name in self._names_starting("cache:", "cache_index"):
                pipeline.memory_usage(self._key(name), samples=0)
            return sum(size or 0 for size in pipeline.execute())

    def stored_for_deliveries(self):
        """What tells workers that results wait to be taken to another queue."""
        return self._names_starting("outbox")

    def usage_expiries_s(self):
        return [self._expiry_s(name) for name in self._names_starting("usage:")]

    def usage_bytes(self):
        keys = map(self._key, self._names_starting("usage:"))
        return sum(self._redis.memory_usage(key, samples=0) for key in keys)

    def stored_for_jobs(self):
        return {name for name in self.key_names() if "job" in name}

    def stored_for_pinned_tasks(self):
        return {name for name in self._names_starting("lane:", "turns:") if "/" in name}

    def stored_for_anyone(self):
        """The keys of single tasks, jobs, readers, tenants, and workers that have no lease."""
        leased = {
            f"worker:{one.decode()}" for one in self._redis.zrange(self._key("leases"), 0, -1)
        }
        return {name for name in self.key_names() if ":" in name} - self.stored_receipts() - leased

    def never_expiring(self, names):
        return {name for name in names if self._expiry_s(name) == math.inf}

    # Tasks and results

    def task_ids(self, start=""):
        """The ids that begin so, of the tasks that are known."""
        ids = {name.removeprefix("id:") for name in self._names_starting("id:")}
        for name, entry in self._entries():
            if "ids" not in entry.get("columns", {}):
                ids.update(
                    f"{name}.{at}" for one in self._known_ranges(entry) for at in offsets(one)
                )
        return {one for one in ids if one.startswith(start)}

    def has_task(self, task_id):
        return self.task_expiry_s(task_id.encode()) > 0

    def notices_from(self, queue):
        """The ids of the notices that this queue has admitted from that one."""
        return self.task_ids(f"notice:{queue}:")

    def waiting_inputs(self):
        """The decoded inputs of all tasks, in a queue that no worker has served."""
        stored = dict(self._redis.xrange(self._key("inputs")))
        return [
            codec.decode(payload, entry["options"].codec)
            for _, entry in self._entries()
            for one in entry["ranges"]
            if (fields := stored.get(f"{one.get('stored')}-0".encode()))
            for payload in Payloads(fields[b"offsets"], fields[b"data"])
            .slice(one["first"] - one["from"], one["count"])
            .items()
        ]

    def input_bytes(self):
        """What is stored of the inputs of the tasks that have not ended."""
        return sum(len(fields[b"data"]) for _, fields in self._redis.xrange(self._key("inputs")))

    def result_bytes(self):
        """What is stored of the results that can be looked up."""
        return sum(self._redis.strlen(self._key(name)) for name in self._names_starting("result:"))

    def entries(self):
        """How many strings hold the inputs of the tasks that have not ended."""
        return self._redis.xlen(self._key("inputs"))

    def handed_back_tasks(self):
        """How many a worker has handed back, and no other has pulled yet."""
        return self._total("deferred")

    def tasks_with_routes(self):
        """How many tasks of this queue's chains have not ended, at whichever stage they are."""
        return sum(
            one["count"]
            for _, entry in self._entries()
            for one in entry["ranges"]
            if one["state"] in UNENDED
            and (entry["options"].then or entry["options"].notify or "origin" in entry["route"])
        )

    def has_deadlines(self):
        """Whether some task has a ttl that Redis has not yet seen run out."""
        return any(
            one.startswith(b"deadline") for one in self._redis.zrange(self._key("timers"), 0, -1)
        )

    def due_times_ms(self):
        """When each delayed task falls due, on Redis's clock."""
        return [at for _, at in self._redis.zrange(self._key("delayed"), 0, -1, withscores=True)]

    def reply_streams(self):
        """The number of entries in each, by its name. Those of the Python clients count too."""
        names = self._names_starting("results:")
        return {name.removeprefix("results:"): self._redis.xlen(self._key(name)) for name in names}

    def job_ids(self):
        """Of the jobs that have no tenant, be they complete or not."""
        return [one.decode().strip() for one in self._redis.zrange(self._key("jobs"), 0, -1)]

    def has_fed_jobs(self):
        """Whether a worker has begun on any job. This costs one command."""
        return any(
            int(n or 0) for n in self._redis.hmget(self._key("state"), "held", "running", "ended")
        )

    def delayed_tasks(self):
        """How many were admitted with a delay and have not joined the others, be it over or not."""
        return self._total("delayed")

    def job_rows_under_way(self):
        """How many rows of jobs are ready for a worker to pull, or held by one and not started."""
        return sum(map(self._total, ("waiting", "deferred", "held"))) - self._total("limited")

    # How long it stays, in seconds. That is math.inf for ever, and 0 if it is not there.

    def task_expiry_s(self, task_id):
        name, offset = self._address(task_id).rsplit(".", 1)
        for one in (one for _, entry in self._entries(name) for one in self._known_ranges(entry)):
            if offset.isdigit() and int(offset) in offsets(one):
                return self._expiry_s(f"result:{name}.{one['run']}") if "run" in one else math.inf
        return 0

    def chunks_expiry_s(self, task_id):
        return self._expiry_s(f"chunks:{self._address(task_id)}")

    def job_expiry_s(self, job_id):
        return self._expiry_s(f"job:{job_id}")

    def job_index_expiry_s(self):
        """Of the list of jobs, and of their tenants' totals of bytes."""
        return min(self._expiry_s("jobs"), self._expiry_s("jobs:bytes"))

    def held_results_expiry_s(self):
        """Of the results that wait for room in another queue."""
        return min(map(self._expiry_s, self._names_starting("outbox:")))

    # What workers have stored of their settings

    def limits(self):
        """By their names in `Limits`. There are none while the defaults hold."""
        return json.loads(self._redis.hget(self._key("state"), "limits") or "{}")

    def tenant_weights(self):
        """All that are stored, whether or not the limits put them in force."""
        table = self._redis.hgetall(self._key("tenant_settings")).items()
        return {name[7:].decode(): float(n) for name, n in table if name.startswith(b"weight ")}

    def settings_bytes(self):
        """All that is stored of the queue as a whole, to be searched for what must not be there."""
        return b"".join(self._redis.hgetall(self._key("state")).values())

    # Workers

    def listed_workers(self):
        """How many workers have left their counts, be they live or not."""
        return sum(
            self._redis.hexists(self._key(one), "counts") for one in self._names_starting("worker:")
        )

    def workers_with_leases(self):
        """The names of the workers that have not been reclaimed, even if their leases are over."""
        return sorted(_worker_name(one) for one in self._redis.zrange(self._key("leases"), 0, -1))

    def workers_that_hold_tasks(self):
        return {
            one.removeprefix("held:").partition(" ")[0] for one in self._names_starting("held:")
        }

    def remembered_processes(self):
        """How many Redis keeps anything of. Workers of the same name count apart."""
        return len(
            {one.partition(":")[2] for one in self._names_starting("worker:", "held:", "receipts:")}
        )

    def lease_ends(self):
        """A value that changes whenever a worker renews its lease."""
        return self._redis.zrange(self._key("leases"), 0, -1, withscores=True)

    def last_heartbeat(self):
        """A value that changes with each heartbeat of any worker."""
        return self._redis.hget(self._key("state"), "beat_at")

    def has_recalls(self):
        """Whether a worker has yet to let go of a task that was cancelled."""
        return any(
            "worker" in one and one["state"] not in UNENDED
            for _, e in self._entries()
            for one in e["ranges"]
        )

    def wake_ups(self):
        """A value that changes whenever the workers are woken."""
        return self._redis.xrange(self._key("signals"))

    def throttled_tenants(self):
        """How many tenants wait for their rate limits."""
        return self._redis.zcard(self._key("throttled"))

    # Redis's clock cannot be set, so these move the times that are stored.

    def expire_leases(self, *hands):
        self._redis.zadd(self._key("leases"), {hand.consumer.name: 1 for hand in hands})

    def end_only_lease_now(self):
        (worker,) = self._redis.zrange(self._key("leases"), 0, -1)
        self._redis.zadd(self._key("leases"), {worker: self._now_ms()})

    def end_grace_period(self):
        """End the time that workers get to renew their leases, after a start or an outage."""
        self._redis.hset(self._key("state"), "calm_at", 1)

    def pass_outage(self, *hands):
        """As after a long outage: these leases have run out, and nobody has been heard from."""
        self.expire_leases(*hands)
        self.end_grace_period()
        self._redis.hset(self._key("state"), "beat_at", 1)

    def pass_deadline(self, task_id):
        """Make the ttl of one task run out."""
        name = self._address(task_id).rpartition(".")[0]
        self._redis.eval(_SET_FIELD, 1, self._key(f"entry:{name}"), "deadline", 1)
        self._redis.zadd(self._key("timers"), {f"deadline {name}": 1}, xx=True)

    def pass_result_ttl(self):
        """Make the results and ids of all tasks expire. Every task must have ended."""
        self._redis.delete(*map(self._key, self.stored_for_tasks() | self.stored_receipts()))

    def lose_tasks(self, *task_ids):
        """Make Redis forget these ids, as it does once their results have expired."""
        assert self._redis.delete(*(self._key(f"id:{one}") for one in task_ids)) == len(task_ids)

    def pass_time_for_rate_limits(self, seconds):
        self._lower_scores("buckets", seconds * 1e6)
        self._lower_scores("throttled", seconds * 1e3)

    def move_usage_back(self, days):
        """As if all that has been used so far had been used so many days earlier."""
        for day in sorted(int(name[6:]) for name in self._names_starting("usage:")):
            self._redis.rename(self._key(f"usage:{day}"), self._key(f"usage:{day - days}"))
        self._redis.hincrby(self._key("state"), "first_usage_day", -days)

    def pass_time_for_deliveries(self, seconds):
        """Age the results that wait for other queues. The lease of a forwarder does not age."""
        for name in self._names_starting("outboxes"):
            self._lower_scores(name, seconds * 1e3)

    def make_deliveries_due(self):
        """End the pauses after a full queue, and the waits for a forwarder that has died."""
        for key in map(self._key, self._names_starting("outboxes")):
            self._redis.eval(_ZERO_SCORES, 1, key)

    def pass_a_second_for_figures(self):
        """Space the samples of the queue's totals a second apart, the last of them a second ago."""
        samples = msgspec.msgpack.decode(self._redis.hget(self._key("state"), "flow"))
        now_ms = self._now_ms()
        for age_s, sample in enumerate(reversed(samples), 1):
            sample[0] = now_ms - age_s * 1000
        self._redis.hset(self._key("state"), "flow", msgspec.msgpack.encode(samples))

    # What others may do to Redis

    def lose_queue(self):
        self._redis.delete(*map(self._key, self.key_names()))

    def lose_reply_streams(self, pipeline=None):
        """With a pipeline, they are lost in one step with its other commands."""
        streams = map(self._key, self._names_starting("results:"))
        (self._redis if pipeline is None else pipeline).delete("nothing", *streams)

    def lose_all_before_a_submit(self):
        """Empty Redis, as if a producer, and no worker, had been the first to write again."""
        with self._redis.pipeline() as both:
            both.flushall().hset(self._key("state"), "layout", LAYOUT).execute()

    def double_first_task(self):
        """Store one task again, as a faulty delivery would. No worker may have served the queue."""
        first = self._key(min(self._names_starting("entry:")))
        self._redis.eval(_COPY_FIRST_TASK, 2, first, self._key("entry:doubled"))

    def lose_records(self):
        """Make Redis forget the states of all tasks, as one that evicts keys may."""
        self._redis.delete(*map(self._key, self._names_starting("entry:")))

    def lose_workers(self):
        """Make Redis forget the workers' leases and counts, and the signals that they wait for."""
        names = self._names_starting("leases", "worker:", "receipts:", "idle", "signals")
        self._redis.delete(*map(self._key, names))

    def lose_inputs(self):
        self._redis.delete(self._key("inputs"))

    def spoil_results(self):
        """Make any script fail that reads a stored result."""
        for key in map(self._key, self._names_starting("result:")):
            self._redis.pipeline().delete(key).rpush(key, "another program's").execute()

    def pulled_and_unstarted(self):
        return self._total("held")

    def spoil_admission(self):
        """Put another program's value in a key that each admission reads."""
        self._redis.set(self._key("tenants"), "another program's")

    def forget_scripts(self, but_for=None):
        """As after a restart, when another process may have loaded the script of one call again."""
        self._redis.script_flush()
        if but_for:
            for _, _, bundle in scripts.loads():
                if hashlib.sha1(bundle.encode()).hexdigest() == but_for.command[1]:
                    self._redis.script_load(bundle)

    def layout(self):
        return int(self._redis.hget(self._key("state"), "layout"))

    def stamp_layout(self, number):
        self._redis.hset(self._key("state"), "layout", number)

    # What a call costs

    @contextlib.contextmanager
    def measure_work(self):
        """The Work is filled in when the block ends. It is that of the whole server."""
        work = Work()
        self._redis.config_resetstat()
        yield work
        stats = self._redis.info("commandstats")
        counts = {name.removeprefix("cmdstat_"): one["calls"] for name, one in stats.items()}
        work.commands = sum(counts.values())
        work.inbox_entries_read = counts.get("xrange", 0)
        work.tenant_pages_read = counts.get("hscan", 0)
        work.whole_tables_read = counts.get("hgetall", 0)

    def _total(self, name):
        return int(self._redis.hget(self._key("state"), name) or 0)

    def _address(self, task_id):
        address = (self._redis.get(self._key("id:") + task_id) or task_id).decode()
        return address if "." in address else address + "."

    def _entries(self, *names):
        """Those of these names, or else all, each as its name and its record."""
        names = names or [name.removeprefix("entry:") for name in self._names_starting("entry:")]
        keys = [self._key(f"entry:{name}") for name in names]
        records = self._redis.eval_ro(RECORD_AS_JSON + _READ_RECORDS, len(keys), *keys)
        pairs = zip(names, records, strict=True)
        return [(name, decode_record(record)) for name, record in pairs if record]

    def _known_ranges(self, entry):
        now_ms = self._now_ms()
        return [
            one
            for one in entry["ranges"]
            if one["state"] in UNENDED or one.get("expires", 0) > now_ms
        ]

    def _now_ms(self):
        seconds, microseconds = self._redis.time()
        return seconds * 1000 + microseconds // 1000

    def _key(self, name):
        return as_bytes(self._prefix + name)

    def _names_starting(self, *starts):
        return {name for name in self.key_names() if name.startswith(starts)}

    def _expiry_s(self, name):
        ms = self._redis.pttl(self._key(name))
        return math.inf if ms == -1 else max(0, ms) / 1000

    def _lower_scores(self, name, amount):
        for member in self._redis.zrange(self._key(name), 0, -1):
            self._redis.eval(_ZINCRBY_WHEN_FULL, 1, self._key(name), -amount, member)


@contextlib.contextmanager
def script_clock(monkeypatch):
    """Gives a function that sets the clock of the scripts which this process calls to a later time.

    Redis expires keys by its own clock, and the scripts of other processes go by that too.
    """
    source, reading = scripts._source, "time[1] * 1e6 + time[2]"
    assert reading in source("lib/queue")

    def forget_bundles():
        scripts._bundle.cache_clear()
        scripts._digest.cache_clear()

    def set_to(moment):
        ahead = f"{reading} + {round(moment.timestamp() - time.time())} * 1e6"
        patch.setattr(scripts, "_source", lambda name: source(name).replace(reading, ahead))
        forget_bundles()

    try:
        with monkeypatch.context() as patch:
            yield set_to
    finally:
        forget_bundles()


def uploaded_bytes(redis, tenant):
    """What the gateway counts against this tenant, for whole files and for uploads under way."""
    return int(redis.hget("jitney:{/v1/files}:files:bytes", f" {tenant}") or 0)


def keys_of_single_jobs(redis):
    """In all queues. The lists of jobs are left out."""
    return set(redis.keys("*:job:*"))


def keys_of_files_and_jobs(redis):
    """In all queues, with the lists of them."""
    return {key for key in redis.keys("*") if re.search(rb"\b(file|job)s?\b", key)}


def _worker_name(consumer):
    return consumer.decode().partition(" ")[0]


def all_stored_for_api_keys(redis):
    """Every byte that Redis has of the gateway's keys, as it can be searched for a secret."""
    prefix = "jitney:{/v1/keys}:"
    return repr([redis.keys(), redis.hgetall(prefix + "records"), redis.xrange(prefix + "changes")])
