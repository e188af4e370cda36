"""An instance: load the handler once, then claim batches and step its engine until told to end."""

import atexit
import os
import signal
import sys
import threading
import traceback
from functools import partial

from ...base.engine import LooksAhead, Resumes
from ...base.errors import StartError, first_line
from ...base.host import devices
from ...base.host.orphans import signal_when_orphaned
from ..messages import LoadFailed, Ready
from .async_serving import serve_async
from .batches.async_engine import AsyncEngine
from .batches.look_ahead import look_ahead
from .channel import Channel
from .description import loaded_snapshot, model_version, source_folders
from .loading import load_engine
from .serving import serve

_EXIT_PATIENCE_S = 2.0


def main() -> None:
    signal_when_orphaned(signal.SIGKILL)
    # A service manager signals every process, but the worker decides when this one is done.
    for number in (signal.SIGINT, signal.SIGTERM):
        usual = signal.signal(number, lambda *_: None)
        # Children that the handler forks must still die when it terminates them.
        os.register_at_fork(after_in_child=partial(signal.signal, number, usual))
    channel = Channel(int(sys.argv[1]), int(sys.argv[2]))
    del sys.argv[1:]

    load = channel.load
    warnings: list[str] = []
    try:
        if load.snapshot:
            from .snapshots import restored  # It imports the Hub's client, which is optional.

            load.snapshot = restored(load.snapshot, warnings.append)
        engine = load_engine(load, warnings.append)
        load.snapshot = loaded_snapshot(load)
        version = model_version(load, warnings.append)
    except BaseException as error:
        reason = str(error) if isinstance(error, StartError) else first_line(error)
        channel.send(LoadFailed(reason, traceback.format_exc(), _ran_out_of_memory(error)))
        return
    if isinstance(engine, LooksAhead):
        channel.look_ahead = partial(look_ahead, engine, any_size=bool(load.preprocess))
    if isinstance(engine, Resumes):
        engine.model_version = version
    ready = partial(Ready, warnings, version, source_folders(load), load.snapshot)
    try:
        if isinstance(engine, AsyncEngine):
            serve_async(engine, channel, lambda why_not: channel.send(ready(why_not, True)))
        else:
            channel.send(ready())
            serve(engine, channel)
    except Exception as error:
        channel.give_up(error)
    _ensure_exit_hooks()
    if isinstance(engine, AsyncEngine):
        engine.runner.close()  # It cancels the asyncio tasks that the handler has left running.


def _ran_out_of_memory(error: BaseException | None) -> bool:
    return bool(error and (devices.is_out_of_memory(error) or _ran_out_of_memory(error.__cause__)))


def _ensure_exit_hooks() -> None:
    """Make sure that the `atexit` hooks run. Call it last, before the main thread returns.

    Python first waits for every thread and multiprocessing child that is not a daemon. One that
    never ends would use up the time that the worker allows.
    """
    running_hooks = threading.RLock()
    atexit.register(running_hooks.acquire)  # The last hook to be registered runs first.

    def hurry() -> None:
        os.killpg(0, signal.SIGTERM)  # This process ignores it.
        if running_hooks.acquire(blocking=False):
            atexit._run_exitfuncs()
            os._exit(0)

    timer = threading.Timer(_EXIT_PATIENCE_S, hurry)
    timer.daemon = True
    timer.start()


if __name__ == "__main__":
    main()
