"""A stock Celery app, for a stock worker; and handlers for the jitney workers beside it."""

import numpy
from celery import Celery

app = Celery("stock")


@app.task(name="exclaim")
def exclaim(text):
    return f"{text}!"


@app.task(name="join")
def join(texts):
    return "+".join(texts)


@app.task(name="mourn")
def mourn(failed_id):
    return f"mourned {failed_id}"


class Unheard(Exception):
    pass


def odd(kinds):
    outputs = {
        "array": {"vector": numpy.arange(3, dtype="float32") / 2},
        "bytes": b"\x00\xff",
        "key": {b"\xff": 1},
        "custom": Unheard("of"),
        "exit": type("SystemExit", (Exception,), {})("now"),
    }
    return [outputs[kind] for kind in kinds]
