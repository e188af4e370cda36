"""A client's background threads, which must not run on in a forked child.

A real thread does not. Under gevent a thread is a greenlet, which does, and would take the replies
that are meant for the parent.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

_greenlets: weakref.WeakSet[Any] = weakref.WeakSet()


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    known_as, never = (os.getpid(), threading.get_ident), threading.Lock()
    never.acquire()

    def run() -> None:
        monkey = sys.modules.get("gevent.monkey")
        if monkey and monkey.is_module_patched("threading"):
            _greenlets.add(sys.modules["gevent"].getcurrent())
        try:
            work()
        finally:
            # After a fork or gevent's patch, threading has forgotten it and would fail at its end.
            if (os.getpid(), threading.get_ident) != known_as:
                never.acquire()

    thread = threading.Thread(target=run, name=f"jitney-{name}", daemon=True)
    thread.start()
    return thread


def stop_inherited() -> None:
    """Call this in the child, right after a fork."""
    while _greenlets:
        sys.modules["gevent"].kill(_greenlets.pop())
