"""A stock Celery app, for a stock worker; and handlers for the jitney workers beside it."""

import json
import os
import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy
from celery import Celery

from .handlers import note

# It names no servers. The stock worker is told of them, and jitney uses its redis_url.
app = Celery("stock")
app.conf.task_routes = {"exclaim": "stock", "join": "stock", "mourn": "stock", "wh*": "stock"}
TOKYO = datetime(2024, 5, 1, 9, 30, tzinfo=timezone(timedelta(hours=9)))


@app.task(name="exclaim")
def exclaim(text):
    return f"{text}!"


@app.task(name="join")
def join(texts):
    return "+".join(texts)


@app.task(name="mourn")
def mourn(failed_id):
    return f"mourned {failed_id}"


@app.task(name="whisper")
def whisper(text):
    return text.lower()


@app.task(name="report")
def report(request, exc, traceback):
    kind, cause = type(exc), exc.__cause__
    call = [request.task, request.args, request.kwargs]
    error = [kind.__module__, kind.__name__, exc.args, isinstance(cause or exc, SoldOut)]
    note("reports", [request.id, os.getpid(), call, error, "SoldOut" in (traceback or "")])


@app.task(name="misbehave")
def misbehave(request, exc, traceback, how):
    note("misbehaved", how)
    if how == "exit":
        os._exit(1)
    time.sleep(1000 if how == "hang" else 0)
    raise LookupError("secret")


class SoldOut(Exception):
    def __init__(self, item, wanted):
        super().__init__(item, wanted)
        self.item = item


class Shop:
    class Closed(KeyError):
        pass


class Rewording(Exception):
    def __init__(self, item):
        super().__init__(f"no {item}")


class Demanding(LookupError):
    def __init__(self, item, wanted):
        super().__init__(f"{wanted} of {item}")


ERRORS = {
    "own": lambda: SoldOut("tea", 3),
    "typed": lambda: SoldOut([TOKYO, date(2024, 5, 1), Decimal("1.10"), UUID(int=1)], b"\xff"),
    "unsendable": lambda: SoldOut(range(3), {"a": (1, None)}),
    "nested": lambda: Shop.Closed("today"),
    "rewording": lambda: Rewording("tea"),
    "demanding": lambda: Demanding("tea", 3),
    "key": lambda: KeyError("tea"),
    "os": lambda: FileNotFoundError(2, "no such file"),
    "unicode": lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
    "bare": ValueError,
    "plain": lambda: Exception("tea", 3),
}


@app.task(name="fail")
def fail(kind):
    raise ERRORS[kind]()


def failing(kinds):
    return [ERRORS[kind]() for kind in kinds]


@app.task(name="describe")
def describe(value):
    return [repr(value), value]


def describing(values):
    return [[repr(value), value] for value in values]


@dataclass
class Booking:
    at: datetime
    on: date


class Unheard(Exception):
    pass


def odd(kinds):
    outputs = {
        "array": {"vector": numpy.arange(3, dtype="float32") / 2},
        "bytes": b"\x00\xff",
        "booking": Booking(TOKYO, TOKYO.date()),
        "json": json.JSONDecodeError("bad", "{", 0),
        "lookalike": SoldOut({"__type__": "tea", "__value__": 1}, 3),
        "marked": {"__type__": "tea", "__value__": 1},
        "long": SoldOut("x" * 100_000, [0] * 100_000),
        "quit": SystemExit(3),
        "key": {b"\xff": 1},
        "custom": Unheard("of"),
        "exit": type("SystemExit", (Exception,), {})("now"),
    }
    return [outputs[kind] for kind in kinds]
