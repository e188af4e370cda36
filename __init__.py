"""jitney: a durable, fair, batching worker service for GPU inference on Redis Streams.

These names and `jitney.testing` are the whole public face. Every other submodule is private.
"""

from typing import TYPE_CHECKING

from .base.errors import (
    BrokerUnavailable,
    JitneyError,
    ModelVersionChanged,
    QueueFull,
    Retry,
    StreamRestarted,
    TaskCancelled,
    TaskExpired,
    TaskFailed,
    TaskNotFound,
    TaskRejected,
)

if TYPE_CHECKING:
    from .client import AsyncJob, AsyncQueue, AsyncTask, Job, Queue, Task

__all__ = [
    "AsyncJob",
    "AsyncQueue",
    "AsyncTask",
    "BrokerUnavailable",
    "JitneyError",
    "Job",
    "ModelVersionChanged",
    "Queue",
    "QueueFull",
    "Retry",
    "StreamRestarted",
    "Task",
    "TaskCancelled",
    "TaskExpired",
    "TaskFailed",
    "TaskNotFound",
    "TaskRejected",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The client loads on first use, so that an instance starts without importing redis.
        if name not in __all__:
            raise AttributeError(f"module 'jitney' has no attribute {name!r}")
        from . import client

        return getattr(client, name)
