"""For a user's tests: run a handler in this process, or serve it on a private queue.

Both read settings as `jitney worker` does, with keyword arguments in the place of its flags.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from .base.errors import TaskFailed
from .base.records import Failure
from .base.values import codec
from .cli.private import private_worker, spare_metrics_port
from .client import Queue
from .client.core.encoding import check_inputs, encode_input
from .config import ConfigError, QueueSettings, load_worker
from .worker.messages import Load
from .worker.runtime.in_process import run_in_process
from .worker.runtime.loading import check_function

__all__ = ["run", "serve"]


def run(handler: str | Callable[..., Any], inputs: Iterable[object], **settings: Any) -> list[Any]:
    """Run a handler in this process, with no Redis, and return what a worker would.

    That is a list with each input's output, or its `TaskFailed`. The handler and its hooks are
    objects or names, and debuggers, mocks and coverage see them. A `Retry` is tried again without a
    wait. The keyword arguments are settings, as in `max_batch_size=2`.
    """
    check_inputs(inputs)
    objects = {key: one for key, one in (settings | {"handler": handler}).items() if callable(one)}
    _, queue = _settings(handler, settings)
    outcomes = run_in_process(queue, list(map(encode_input, inputs)), objects)
    return [_failed(one) if isinstance(one, Failure) else codec.decode(one) for one in outcomes]


@contextmanager
def serve(handler: str | Callable[..., Any], **settings: Any) -> Iterator[Queue]:
    """Start a real worker on a private Redis, and give a `with` block their `Queue`.

    The worker imports the handler by name, from this process's `sys.path`. What it has logged and
    printed goes to standard error at the end, where pytest shows it if the test fails. The keyword
    arguments are settings. It needs `redis-server` or `valkey-server` on `PATH`.
    """
    for code in filter(callable, (handler, *settings.values())):
        _check_importable(code)
    name, queue = _settings(handler, settings)
    if callable(handler) and not isinstance(handler, type):  # The worker sees only variables.
        check_function(Load.of(queue, "", "", ""))
    variables = {
        f"JITNEY_{key.upper()}": value if isinstance(value, str) else json.dumps(value)
        for key, value in _with_names(settings).items()
    }
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    with ExitStack() as stack:
        with patch.dict(os.environ, variables):
            flags = [] if "metrics_port" in settings else spare_metrics_port()
            worker = stack.enter_context(private_worker([*flags, "--", f"{name}={queue.handler}"]))
            stack.callback(lambda: sys.stderr.write(worker.process.output()))
            served = stack.enter_context(worker.connect(name))
        yield served


def _settings(handler: object, settings: dict[str, Any]) -> tuple[str, QueueSettings]:
    config = load_worker([_name_of(handler)], _with_names(settings), "the arguments")
    (named,) = config.queues.items()
    return named


def _with_names(settings: dict[str, Any]) -> dict[str, Any]:
    """Functions and paths become text, and None counts as not given."""
    return {
        key: _name_of(value) if callable(value) or isinstance(value, os.PathLike) else value
        for key, value in settings.items()
        if value is not None
    }


def _name_of(code: Any) -> str:
    if not callable(code):
        return str(code)
    named = code if hasattr(code, "__qualname__") else type(code)
    module = getattr(named, "__module__", None) or "builtins"  # `str.lower` names none.
    return f"{module}:{named.__qualname__}"


def _check_importable(code: object) -> None:
    name = _name_of(code)
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    if module == "__main__" or found is not code:
        raise ConfigError(
            f"a worker cannot import {name}; define it at the top of a module, "
            "or name it as module:attribute"
        )


def _failed(failure: Failure) -> TaskFailed:
    return TaskFailed(failure.error, failure.code, failure.error_type, failure.traceback)
