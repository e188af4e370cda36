"""Refuses a setting that was meant for a queue, and would have no effect on it.

A setting is meant for a queue if it is in that queue's table, or is a flag that no other queue of
the worker can use. Variables and the top of jitney.toml serve many workers, so they always pass.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from pydantic import Field

from .built_ins import BUILT_INS
from .settings import QueueSettings


class _Use(NamedTuple):
    """Which queues a setting has an effect on: in words, and as a test."""

    only_for: str
    applies: Callable[[QueueSettings], bool]


_GENERATE = _Use("generate", lambda queue: queue.generates)
_USES = {
    "dtype": _Use(
        "built-in models (a class of your own can take --option dtype=...)",
        lambda queue: queue.handler in BUILT_INS and not queue.is_remote,
    ),
    "hook_threads": _Use("preprocess and postprocess", lambda queue: queue.has_hooks),
    "tenant_token_budgets": _Use(
        "embed, rerank, generate and proxy, which count tokens",
        lambda queue: queue.handler in ("embed", "rerank", "generate", "proxy"),
    ),
    "max_num_tokens": _GENERATE,
    "capacity_policy": _GENERATE,
    "enable_block_reuse": _GENERATE,
    "enable_prefix_aware_scheduling": _GENERATE,
    "tokens_per_block": _GENERATE,
    "max_cache_tokens": _GENERATE,
}


class Source(Protocol):
    """The flags or a queue's table, and its name for error messages."""

    @property
    def place(self) -> str: ...
    @property
    def values(self) -> Mapping[str, Any]: ...


class SharingQueueSettings(QueueSettings):
    """The settings of a user's handler that gets a `model` or options along with other queues.

    Only an instance, which imports the handler, can tell a class from a function. A function takes
    no arguments, so the instance refuses all but the shared ones.
    """

    shared_arguments: dict[str, list[str] | None] = Field(default={}, repr=False)
    """For each, the other handlers of which one must be a class; None if that cannot be checked."""


def unused_settings(
    queues: Mapping[str, QueueSettings], tables: Mapping[str, Source], flags: Source
) -> Iterator[str]:
    """An error message for each setting that has no effect on the queues that it was meant for."""
    meant = [(table, [queues[name]]) for name, table in _own_tables(queues, tables).items()]
    for source, group in [*meant, (flags, list(queues.values()))]:
        for setting, use in _USES.items():
            if setting in source.values and not any(map(use.applies, group)):
                handlers = " or ".join(dict.fromkeys(queue.handler for queue in group))
                yield (
                    f"{source.place}: {setting} has no effect on {handlers}, "
                    f"since it is only for {use.only_for}; remove it"
                )


def with_shared_arguments(
    queues: Mapping[str, QueueSettings], tables: Mapping[str, Source], flags: Source
) -> dict[str, QueueSettings]:
    """The queues, of which each with a user's handler says what may be meant for another."""
    handlers = {queue.handler for queue in queues.values()}
    # An instance may look at the handlers in its own module, but must not import any other.
    have_one_module = len({handler.partition(":")[0] for handler in handlers}) == 1
    flagged = _arguments(flags.values) if have_one_module else set()
    marked, tables = dict(queues), _own_tables(queues, tables)
    for name, queue in queues.items():
        others = sorted(handlers - {queue.handler})
        own = _arguments(tables[name].values if name in tables else {})
        shared = {one: others if one in flagged else None for one in _arguments(dict(queue)) - own}
        if shared and queue.handler not in BUILT_INS:
            marked[name] = SharingQueueSettings.model_construct(
                **dict(queue), shared_arguments=shared
            )
    return marked


def _own_tables(
    queues: Mapping[str, QueueSettings], tables: Mapping[str, Source]
) -> dict[str, Source]:
    """A table that names another handler than the command line does was written for that one."""
    return {
        name: tables[name]
        for name, queue in queues.items()
        if name in tables and tables[name].values.get("handler", queue.handler) == queue.handler
    }


def _arguments(values: Mapping[str, Any]) -> set[str]:
    """The names of what these settings pass to a handler's constructor."""
    options = QueueSettings(options=values.get("options", {})).options
    return {*options, *([] if values.get("model") is None else ["model"])}
