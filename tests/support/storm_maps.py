"""The half of a storm's load that goes through `map`, with poison rows among it.

Nobody can look a row up, so it is judged by what `map` yields and by the dead letters' inputs.
"""

import asyncio
import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import zip_longest

import msgspec

from jitney import AsyncQueue, Queue, TaskCancelled, TaskFailed, TaskNotFound

CRASHES, RAISES, RETRIES = "exit:", "raise:", "flaky:1:"
"""How a text begins that makes the scripted handler exit, raise, or ask once for a Retry."""
POISONS = CRASHES, RAISES, RETRIES
FORFEITS = TaskNotFound, TaskCancelled
"""The outcomes of a row that went with Redis's data, and of those in flight behind it."""


class MapCall:
    """One caller of `map`: its inputs, and their outcomes so far."""

    def __init__(self, texts):
        self.texts, self.outcomes = texts, []
        self.future = None
        self.drawn = 0
        """How many inputs `map` has taken."""
        self.at_risk = range(0)
        """The places of the rows that may have been in flight when Redis lost its data."""

    def inputs(self):
        for text in self.texts[self.drawn :]:
            self.drawn += 1
            yield text

    def read(self, map_inputs):
        try:
            for output in map_inputs(self.inputs()):
                self.outcomes.append(comparable(output))
        except TaskNotFound:
            self._forfeit()
            self.read(map_inputs)

    async def read_async(self, map_inputs):
        try:
            async for output in map_inputs(self.inputs()):
                self.outcomes.append(comparable(output))
        except TaskNotFound:
            self._forfeit()
            await self.read_async(map_inputs)

    def _forfeit(self):
        """A lost row ends a `map` even with `return_exceptions`, which cancels those behind it."""
        self.outcomes.append(TaskNotFound)
        self.outcomes += [TaskCancelled] * (self.drawn - len(self.outcomes))


class Maps:
    """Calls of `map` that run in the background, in threads and on one event loop."""

    def __init__(self, url):
        self.calls = []
        self._lost_letters = []
        self._cleanup = contextlib.ExitStack()
        self._threads = self._cleanup.enter_context(ThreadPoolExecutor(256))
        self._queue = self._cleanup.enter_context(Queue("q", url))
        self._twin, self._loop = AsyncQueue("q", url), asyncio.new_event_loop()
        self._loop_thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._loop_thread.start()
        # A client sits out an outage only once it has reached Redis.
        with contextlib.suppress(TaskNotFound):
            self._queue.task("unknown").status()
        with contextlib.suppress(TaskNotFound):
            self._on_loop(self._twin.task("unknown").status()).result(60)

    def close(self):
        self._on_loop(self._twin.close()).result(60)
        self._cleanup.close()
        wait([call.future for call in self.calls], 60)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._loop_thread.join()
        self._loop.close()

    def start(self, texts, is_async, **options):
        call = MapCall(texts)
        options["return_exceptions"] = True
        if is_async:
            call.future = self._on_loop(call.read_async(partial(self._twin.map, **options)))
        else:
            call.future = self._threads.submit(call.read, partial(self._queue.map, **options))
        self.calls.append(call)

    def running(self):
        """The calls that have yet to end. If one has raised, so does this."""
        return [call for call in self.calls if not call.future.done() or call.future.result()]

    @contextlib.contextmanager
    def losing_data(self, admin):
        """Redis is emptied inside this block, which excuses only the rows then in flight."""
        yielded = {call: len(call.outcomes) for call in self.running()}
        self._lost_letters += _letters(admin)
        yield
        for call, first in yielded.items():
            call.at_risk = range(call.at_risk.start if call.at_risk else first, call.drawn)

    def faults(self, admin):
        """What is wrong, once every call has ended, as a kind and an input and what was seen."""
        faults, letters = [], Counter(self._lost_letters + _letters(admin))
        for call in self.calls:
            for place, (text, outcome) in enumerate(zip_longest(call.texts, call.outcomes)):
                at_risk = place in call.at_risk
                forfeited = outcome is TaskCancelled or (at_risk and outcome is TaskNotFound)
                if text is None:
                    faults.append(("stray", text, outcome))
                elif outcome != expected(text) and not forfeited:
                    faults.append(("wrong", text, outcome))
                elif text.startswith((CRASHES, RAISES)):
                    count = letters.pop(text, 0)
                    if count != 1 and not (count == 0 and (at_risk or forfeited)):
                        faults.append(("dead letters", text, count))
        return faults + [("dead letters", text, count) for text, count in letters.items()]

    def _on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


def _letters(admin):
    """Jobs share the queue, and their rows are judged by their results."""
    letters = (letter for letter in admin.dead_letters() if not letter.source.job)
    return [msgspec.msgpack.decode(letter.input) for letter in letters]


def comparable(output):
    """An output as it is, and an error in a form that can be compared."""
    if isinstance(output, TaskFailed):
        return output.code, str(output) if output.code == "handler_error" else ""
    return type(output) if isinstance(output, TaskNotFound) else output


def expected(text):
    if text.startswith(CRASHES):
        return "crashed", ""
    if text.startswith(RAISES):
        return "handler_error", f"ValueError: cannot serve {text}"
    return text.upper()
