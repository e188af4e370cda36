"""What the blocking and the asyncio connections both know of a round trip. It does no I/O."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import hiredis
import redis
from redis.exceptions import MovedError

from ...base.backoff import Backoff
from ...base.errors import BrokerUnavailable, QueueFull
from . import scripts
from .calls import Call, Command
from .errors import RedisNotReady, explain
from .topology import Primary

_MAX_MOVES = 3
_LONGEST_TRY_S = 8.0
"""A try that took longer than its timeouts allow was made by a process that slept."""
_PIECE_BYTES = 2**20
_BLOCK_SLACK_S = 2.0
"""Redis ends a blocking call only at its next tick, which may be a second away."""
_PACKER = redis.Connection()


class RetryBudget:
    """The time left for retries. It runs from the first failure, but not while suspended."""

    def __init__(self, seconds: float) -> None:
        self._left_s = seconds
        self._failed_at: float | None = None

    def lasts(self, more_s: float = 0) -> bool:
        """Record a failure, and tell whether the budget covers so many seconds more."""
        now = time.monotonic()
        if self._failed_at is not None:
            self._left_s -= min(now - self._failed_at, _LONGEST_TRY_S)
        self._failed_at = now
        return more_s < self._left_s


class RoundTrip:
    """Calls that go to Redis together and run in order, and whether to try again if that fails.

    A failed try may have run in part or whole, which is why every call must be safe to repeat.
    """

    def __init__(
        self, calls: Sequence[Call[Any]], primary: Primary, retry_s: float, may_have_run: bool
    ) -> None:
        self.commands = [call.command for call in calls]
        blocks_s = sum([call.blocks_s for call in calls])
        self.min_timeout_s = blocks_s and blocks_s + _BLOCK_SLACK_S
        """How long a reply must be waited for, however short the socket's timeout is."""
        self._calls = calls
        self._primary = primary
        self._may_have_run = may_have_run
        self._retry_budget = RetryBudget(retry_s)
        self._backoff = Backoff(first_s=0.02, max_s=0.5)
        self._moves = self._load_count = 0
        self._failed: Command = ()
        """The last command that was answered with an error."""

    def with_scripts(self, replies: list[Any]) -> list[Command]:
        """If Redis lacked a script: the loads, then all commands from that one on, in order."""
        first = scripts.first_unloaded(replies)
        if first is None:
            return []
        loads = scripts.loads()
        self._load_count = len(loads)
        return loads + self.commands[first:]

    def answers(self, replies: list[Any], replies_with_scripts: list[Any]) -> list[Any]:
        """Parse the replies. One that is an error is raised."""
        self._primary.has_answered = True
        if replies_with_scripts:
            for loaded in replies_with_scripts[: self._load_count]:
                if isinstance(loaded, Exception):
                    raise loaded
            again = replies_with_scripts[self._load_count :]
            replies[-len(again) :] = again
        answers = []
        for call, reply in zip(self._calls, replies, strict=True):
            if not isinstance(reply, Exception):
                answers.append(call.parse(reply))
            elif call.if_full and isinstance(full := self._explain(reply), QueueFull):
                answers.append(call.if_full(full))
            else:
                self._failed = call.command
                raise reply
        return answers

    def pause_after(self, error: Exception) -> float:
        """How long to wait before the next try. If there is none, jitney's own error is raised."""
        ours, moved = self._explain(error), isinstance(error, MovedError)
        if isinstance(ours, RedisNotReady):
            self._primary.has_answered = True
        elif type(ours) is not BrokerUnavailable:
            raise ours from None
        self._primary.forget()
        self._may_have_run |= not moved
        self._moves += moved
        pause_s = self._backoff.next_s()
        in_time = self._primary.has_answered and self._retry_budget.lasts(pause_s)
        # A Cluster slot that has moved is no outage, so its new node is always tried.
        if not (in_time or (moved and self._moves <= _MAX_MOVES)):
            raise ours from None
        return pause_s

    def _explain(self, error: Exception) -> Exception:
        ours = explain(error, self._primary.topology, self._primary.queue, self._failed)
        if self._may_have_run and isinstance(ours, QueueFull):
            # QueueFull promises that nothing was admitted, which is no longer known.
            return BrokerUnavailable(f"{ours}; an earlier try may have been admitted")
        return ours


def encode_commands(commands: Iterable[Command]) -> Iterator[memoryview]:
    """The commands' bytes, in pieces, so that the socket's timeout applies to each and not to all.

    redis-py's own packer passes each argument through Python, which costs a tenth of a no-op task.
    So it gets only the round trips that have a memoryview, which it does not copy.
    """
    commands = list(commands)
    if memoryview in map(type, chain.from_iterable(commands)):
        parts = _PACKER.pack_commands(commands)
    else:
        parts = [b"".join(map(hiredis.pack_command, commands))]  # type: ignore[arg-type]
    for part in parts:
        for at in range(0, len(part), _PIECE_BYTES):
            yield memoryview(part)[at : at + _PIECE_BYTES]
