"""From a handler's name to an engine. Each way to fail has a message of one line."""

import asyncio
import functools
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, cast

from ...base.engine import Engine
from ...base.errors import StartError, first_line
from ...base.host import devices
from ..messages import Load
from .assembly import Loaded, assemble, is_async
from .batches.async_engine import AsyncEngine
from .batches.hooks import Hook
from .description import model_name

if TYPE_CHECKING:
    from ...config.built_ins import BuiltIn


def load_engine(
    load: Load,
    warn: Callable[[str], None],
    given: Mapping[str, Any] | None = None,
    fatal: tuple[type[Exception], ...] = (),
) -> Engine | AsyncEngine:
    """`given` has the handler or hooks that need no import, by setting. `fatal` errors escape."""
    select_device(load)
    given, arguments = given or {}, load.arguments
    handler = given["handler"] if "handler" in given else find_handler(load)
    if is_built_in := _is_built_in(load):
        from ...config import QueueSettings

        settings = QueueSettings.model_validate_json(load.settings)
        if settings.generates:
            with _building(load), _same_files(load):
                engine: Engine = handler(settings, load.device)
            return engine
        remote = {"queue": load.queue, "settings": settings}
        arguments = (remote if settings.is_remote else settings.built_in_options) | arguments

    # A hook in a module is imported first, so that a wrong name does not wait for the model.
    names = {"preprocess": load.preprocess, "postprocess": load.postprocess}
    hooks = {
        setting: given[setting] if setting in given else _import(name, f"{setting} {name}")
        for setting, name in names.items()
        if name and ":" in name
    }
    runner = None
    if not inspect.isclass(handler):
        check_function(load)
    elif is_async(handler):
        runner = asyncio.Runner()
        handler = runner.run(_build_on_loop(handler, load, arguments))
    else:
        handler = _build(handler, load, arguments)
    for setting, name in names.items():
        if name and setting not in hooks:
            hooks[setting] = _method(handler, name, setting, load)
    loaded = Loaded(handler, **hooks, is_built_in=is_built_in, runner=runner)
    return assemble(loaded, load, warn, fatal)


def select_device(load: Load) -> None:
    """A server that the handler starts has the device to itself, and needs no torch here."""
    if not (_is_built_in(load) and _built_ins()[load.handler].remote):
        devices.select(load.device)


def find_handler(load: Load) -> Any:
    """What the handler's name stands for, imported but not built."""
    if not _is_built_in(load):
        return _import_handler(load.handler)
    with _building(load):
        return _import_built_in(load)


def check_function(load: Load) -> None:
    """Refuse a `model` or options that were meant for this handler, which is not a class."""
    shared = json.loads(load.settings).get("shared_arguments", {})

    def is_for_another(argument: str) -> bool:
        others = shared.get(argument, [])
        return others is None or any(inspect.isclass(_import_handler(one)) for one in others)

    if own := [name for name in load.arguments if not is_for_another(name)]:
        names = ", ".join(name if name == "model" else f"the option {name}" for name in own)
        raise StartError(
            f"the handler {load.handler} is not a class, so it cannot take {names}; "
            "remove that, or make the handler a class whose constructor takes it"
        )


def _is_built_in(load: Load) -> bool:
    return ":" not in load.handler and load.handler in _built_ins()


def _built_ins() -> "dict[str, BuiltIn]":
    # Importing config loads pydantic, which a user's own handler need not wait for.
    from ...config.built_ins import BUILT_INS

    return BUILT_INS


def _import_built_in(load: Load) -> Any:
    if load.log_level:
        from ...base.logs import configure_logs

        configure_logs(load.log_level, load.log_format)
    name = load.handler
    module, _, attribute = _built_ins()[name].target.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except ModuleNotFoundError as error:
        extra = _built_ins()[name].extra
        raise StartError(
            f"the handler {name} needs {error.name}; install jitney with its [{extra}] extra"
        ) from error


def _import_handler(name: str) -> Any:
    module, colon, path = name.partition(":")
    if not (module and colon and path) or module.endswith(".py") or os.sep in module:
        raise StartError(
            f"the handler {name!r} must be module:attribute, as in handlers:Sentiment, "
            f"or a built-in: {', '.join(_built_ins())}"
        )
    return _import(name, f"the handler {name}")


def _import(name: str, what: str) -> Any:
    module, _, path = name.partition(":")
    if sys.path[:1] != [os.getcwd()]:
        sys.path.insert(0, os.getcwd())
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except BaseException as error:
        raise StartError(f"cannot import {what}: {first_line(error)}") from error


def _method(handler: object, name: str, setting: str, load: Load) -> Hook:
    if (method := getattr(handler, name, None)) is None:
        raise StartError(
            f"{setting} is {name!r}, but the handler {load.handler} has no such method; "
            "name a function as module:function"
        )
    return cast(Hook, method)


async def _build_on_loop(handler_class: type, load: Load, arguments: dict[str, Any]) -> Any:
    """The constructor may make a client that needs a running event loop, and keeps it."""
    return _build(handler_class, load, arguments)


def _build(handler_class: type, load: Load, arguments: dict[str, Any]) -> Any:
    with _building(load), _same_files(load):
        parameters = inspect.signature(handler_class).parameters
        wants_device = "device" in parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        return handler_class(**({"device": load.device} if wants_device else {}), **arguments)


def _same_files(load: Load) -> AbstractContextManager[None]:
    """Has a built-in read the files that this worker has loaded before, if there are any."""
    if not load.snapshot:
        return nullcontext()
    from .snapshots import reading_from

    return reading_from(load.snapshot, model_name(load))


@contextmanager
def _building(load: Load) -> Iterator[None]:
    try:
        yield
    except StartError:
        raise
    except BaseException as error:
        raise StartError(f"cannot build the handler {load.handler}: {first_line(error)}") from error
