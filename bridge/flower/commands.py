"""The inspect and control commands that a jitney worker answers, by Celery's names.

They are called in the mailbox's thread. What reads or changes the worker runs on its loop.
"""

from collections.abc import Callable
from typing import Any

from ...base.errors import JitneyError
from ...broker.redis.connection import Connections
from ...worker.observer import RunningWorker
from .controls import WorkerControls
from .inspection import Inspection
from .mailbox import Command
from .revocation import Revocation

_ANSWER_S = 5.0


def commands(
    worker: RunningWorker, inspection: Inspection, heartbeat: Callable[[], None]
) -> dict[str, Command]:
    settings = worker.config.settings
    controls = WorkerControls(worker)
    own = Connections(settings.redis_url)
    revocations = [Revocation(queue, own[queue]) for queue in worker.queues]

    def on_loop(work: Callable[..., Any], *args: Any) -> Any:
        return worker.ask(lambda: work(*args), _ANSWER_S)

    def revoke(task_id: str | list[str], terminate: bool = False, **_: Any) -> dict[str, str]:
        ids = task_id if isinstance(task_id, list) else [task_id]
        for revocation in revocations:
            revocation.revoke([str(one).encode() for one in ids], terminate)
        return {"ok": f"{len(ids)} flagged as revoked"}

    def revoke_stamped(
        headers: dict[str, Any] | list[str], terminate: bool = False, **_: Any
    ) -> dict[str, str]:
        stamps = _stamps(headers) if isinstance(headers, list) else headers
        for revocation in revocations:
            revocation.revoke_stamped(stamps, terminate)
        return {"ok": f"the stamps under {len(stamps)} headers are flagged as revoked"}

    def revoked(**_: Any) -> list[str]:
        ids = (task_id for revocation in revocations for task_id in revocation.revoked())
        return [task_id.decode() for task_id in dict.fromkeys(ids)]

    def switch_events(wanted: bool) -> dict[str, str]:
        # Flower asks for them every few seconds, and would undo the operator's choice.
        state = "on" if settings.celery_task_events else "off"
        if wanted != settings.celery_task_events:
            raise JitneyError(f"task events stay {state}; the setting celery_task_events decides")
        return {"ok": f"task events are {state}"}

    return {
        "ping": lambda **_: on_loop(lambda: {"ok": "pong"}),
        "stats": lambda **_: on_loop(inspection.stats),
        "conf": lambda **_: inspection.conf(),
        "registered": lambda **_: inspection.registered(),
        "active_queues": lambda **_: on_loop(inspection.active_queues),
        "active": lambda safe=False, **_: on_loop(inspection.tasks, True, safe),
        "reserved": lambda safe=False, **_: on_loop(inspection.tasks, False, safe),
        "scheduled": lambda **_: [],  # Delayed tasks wait in Redis, not in a worker.
        "revoked": revoked,
        "hello": lambda **_: None,  # A starting Celery worker asks for clocks and revoked ids.
        "heartbeat": lambda **_: on_loop(heartbeat),
        "enable_events": lambda **_: switch_events(True),
        "disable_events": lambda **_: switch_events(False),
        "revoke": revoke,
        "revoke_by_stamped_headers": revoke_stamped,
        "terminate": lambda task_id, **_: revoke(task_id, terminate=True),
        "shutdown": lambda **_: on_loop(controls.shutdown),
        "cancel_consumer": lambda queue, **_: on_loop(controls.pause, queue, True),
        "add_consumer": lambda queue, **_: on_loop(controls.pause, queue, False),
        "pool_grow": lambda n=1, **_: on_loop(controls.resize, n, 1),
        "pool_shrink": lambda n=1, **_: on_loop(controls.resize, n, -1),
    }


def _stamps(pairs: list[str]) -> dict[str, list[str]]:
    """`celery control` sends each stamp as HEADER=VALUE."""
    stamps: dict[str, list[str]] = {}
    for header, equals, value in (pair.partition("=") for pair in pairs):
        if not equals:
            raise JitneyError("write each stamp as HEADER=VALUE")
        stamps.setdefault(header, []).append(value)
    return stamps
