"""Runs a worker from start to exit.

The first SIGTERM or SIGINT drains the worker. Running batches finish, and its other tasks go back
to the front of their queues. A second signal hands the running batches back too.
"""

import asyncio
import signal
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack

import structlog

from ..base.errors import StartError
from ..base.host import nvidia
from ..base.host.open_files import raise_open_files_limit
from ..base.logs import start_logs
from ..broker.redis.embedded import embedded_redis
from ..config import WorkerConfig
from ..scheduler import ResourcePool
from .observer import Observer, RunningWorker
from .placement.swapper import Swapper
from .queue_loop import QueueLoop, RedisAccess
from .queue_worker import QueueWorker, Shared
from .redis_check import RedisCheck

log = structlog.get_logger()


def run_worker(config: WorkerConfig, observers: Sequence[Observer] = ()) -> None:
    """Serve until a signal comes. Raises a JitneyError if the worker cannot start or go on."""
    settings = config.settings
    start_logs(settings.log_level, settings.log_format)
    raise_open_files_limit()
    for variable in config.unknown_variables:
        log.warning("unknown_variable", variable=variable)
    resources = _resource_pool(config)
    with ExitStack() as stack:
        if settings.embedded_redis:
            stack.enter_context(embedded_redis(settings.redis_url, settings.data_dir / "redis"))
        redis_check = RedisCheck(config)
        redis_check.run()
        asyncio.run(_serve(config, resources, observers, redis_check))


def _resource_pool(config: WorkerConfig) -> ResourcePool:
    try:
        return ResourcePool(
            {name: queue.resources for name, queue in config.queues.items()},
            {name: queue.weight for name, queue in config.queues.items()},
            config.settings.device_resources,
        )
    except ValueError as error:
        raise StartError(str(error)) from None


async def _serve(
    config: WorkerConfig,
    resources: ResourcePool,
    observers: Sequence[Observer],
    redis_check: RedisCheck,
) -> None:
    loop, settings = asyncio.get_running_loop(), config.settings
    background = asyncio.TaskGroup()
    shared = Shared(config, observers, background, resources, Swapper(settings))
    served_queues = {queue: QueueWorker(queue, shared) for queue in config.queues}
    access = RedisAccess(settings, len(served_queues))
    loops = {
        queue: QueueLoop(one, access, settings, observers) for queue, one in served_queues.items()
    }
    worker = RunningWorker(config, served_queues)
    stop = worker.draining
    faults: list[BaseException] = []
    devices = {queue: _first_devices(queue, config) for queue in config.queues}

    def on_signal() -> None:
        if stop.is_set():
            for queue, served in served_queues.items():
                served.interrupt()
                loops[queue].stop_waiting_for_redis()
        stop.set()

    def on_bug(_: object, context: dict[str, object]) -> None:
        # State may be half changed. Dying is safe: the lease returns all that we hold.
        error = context.get("exception")
        log.error("internal_error", what=context["message"], exc_info=error)
        if isinstance(error, Exception) and not isinstance(error, OSError):
            faults.append(StartError("the worker met an internal error; its traceback is above"))
            stop.set()
            on_signal()

    async def guard(work: Awaitable[None]) -> bool:
        try:
            await work
        except StartError as error:
            faults.append(error)
            stop.set()
            return False
        return True

    async def serve(queue: str, served: QueueWorker) -> None:
        async def start() -> None:
            if await guard(served.start(devices[queue])) and not stop.is_set():
                log.info("serving", queue=queue, worker=settings.name)

        async def drain() -> None:
            watch = background.create_task(served.watch_source()) if settings.reload else None
            await stop.wait()
            if watch:
                watch.cancel()
            await served.stop()
            loops[queue].leave()

        steps = [background.create_task(start()), background.create_task(drain())]
        await asyncio.sleep(0)  # The first heartbeat must list the instances.
        if not await guard(loops[queue].run()):
            served.interrupt()
        await asyncio.gather(*steps)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal)
    loop.set_exception_handler(on_bug)
    async with background:
        queues = [background.create_task(serve(*pair)) for pair in served_queues.items()]
        accessing = background.create_task(access.run())
        background.create_task(guard(redis_check.finish(stop)))
        for observer in observers:
            background.create_task(guard(observer.run(worker)))
        await stop.wait()
        if not faults:
            log.info("draining", worker=settings.name)
        await asyncio.gather(*queues)
        accessing.cancel()
        worker.drained.set()
    if faults:
        raise faults[0]
    log.info("stopped", worker=settings.name)


def _first_devices(queue: str, config: WorkerConfig) -> Sequence[str]:
    if named := config.queues[queue].instances:
        return named
    if not config.queues[queue].needs_device:
        return ["cpu"]
    devices, reason = nvidia.default_devices(config.settings.require_gpu)
    if reason:
        log.warning("gpu_unusable", queue=queue, serving_on="cpu", reason=reason)
    return devices
