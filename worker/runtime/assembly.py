"""From a loaded handler and its hooks to an engine. Each way to fail has a message of one line."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from ...base.engine import Preparing
from ...base.errors import StartError
from ...scheduler.batch.memory import MemoryLimit
from ..messages import Load
from .batches.async_engine import AsyncEngine
from .batches.batch_calls import Stages
from .batches.batch_engine import BatchEngine
from .batches.call_timeouts import CallTimeouts
from .batches.hook_pool import HookPool
from .batches.hooks import Hook, Postprocessor, Preprocessor
from .batches.look_ahead import InputStage
from .batches.outputs import OutputEncoder
from .values.annotations import converter_for


class Loaded(NamedTuple):
    """A queue's own code, imported and built."""

    handler: Any
    preprocess: Hook | None = None
    postprocess: Hook | None = None
    is_built_in: bool = False
    runner: asyncio.Runner | None = None
    """It has the event loop on which an async handler was built, if it was."""


def assemble(
    loaded: Loaded, load: Load, warn: Callable[[str], None], fatal: tuple[type[Exception], ...] = ()
) -> BatchEngine | AsyncEngine:
    handler = loaded.handler
    _check(handler, f"the handler {load.handler}", "one list of inputs")
    _check_hook(loaded.preprocess, f"preprocess {load.preprocess}")
    _check_hook(loaded.postprocess, f"postprocess {load.postprocess}")
    if load.concurrency > 1 and not is_async(handler):
        raise StartError(
            f"concurrency is {load.concurrency}, but the handler {load.handler} is not async def; "
            "make it that, or run several instances"
        )

    outputs = OutputEncoder(load.device, load.max_output_bytes, fatal)
    pool = HookPool(
        load.hook_threads if loaded.preprocess or loaded.postprocess else 0, load.device
    )
    preparing = handler if isinstance(handler, Preparing) else None
    if loaded.preprocess:
        check = converter_for(handler, warn) if loaded.is_built_in else None
        preprocessor = Preprocessor(loaded.preprocess, pool, outputs, check)
        convert = converter_for(loaded.preprocess, warn, takes_list=False)
        inputs = InputStage(convert, preprocessor, preparing)
    else:
        inputs = InputStage(converter_for(handler, warn), None, preparing)
    postprocessor = Postprocessor(loaded.postprocess, pool, outputs) if loaded.postprocess else None
    stages = Stages(inputs, MemoryLimit(load.max_batch_size), handler, postprocessor, outputs)
    if is_async(handler):
        timeouts = CallTimeouts(load.batch_timeout_s)
        return AsyncEngine(stages, load.concurrency, timeouts, loaded.runner or asyncio.Runner())
    return BatchEngine(stages)


def is_async(handler: Any) -> bool:
    """Of a class: whether its objects are."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    kind = handler if inspect.isclass(handler) else type(handler)
    return any(
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        for function in (handler, kind.__call__)
    )


def _check_hook(hook: Hook | None, name: str) -> None:
    if hook is not None:
        _check(hook, name, "one item")
        if is_async(hook) or inspect.isgeneratorfunction(hook):
            raise StartError(f"{name} runs on a thread, so it must be a plain function")


def _check(function: object, name: str, argument: str) -> None:
    if not callable(function):
        raise StartError(f"{name} is not callable")
    if inspect.isfunction(function.__call__):  # Python 3.11 takes a static one for a method.
        function = function.__call__
    try:
        own = inspect.signature(function, follow_wrapped=False)
        # A decorator that names its parameters may supply the function's others itself.
        passes_on = any(one.kind is one.VAR_POSITIONAL for one in own.parameters.values())
        (inspect.signature(function) if passes_on else own).bind([])
    except TypeError as error:
        raise StartError(f"{name} must take {argument}: {error}") from error
    except ValueError:
        pass  # Some built-in functions have no signature.
