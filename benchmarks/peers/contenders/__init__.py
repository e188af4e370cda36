"""The contenders. Each module has `start(job)`, which yields a Client, and holds its own tuning.

Every one runs a single copy of the handler, one call at a time, as if it owned one device.
"""

from typing import NamedTuple


class Contender(NamedTuple):
    label: str
    module: str
    peer: bool = False
    durable: bool = True


CONTENDERS = {
    "jitney": Contender("jitney", "jitney"),
    "in-process": Contender("in-process", "in_process", durable=False),
    "bare": Contender("bare redis-py loop", "bare"),
    "bare-overlapped": Contender("bare loop, overlapped", "bare"),
    "celery": Contender("Celery", "celery", peer=True),
    "celery-batches": Contender("celery-batches", "celery", peer=True),
    "dramatiq": Contender("dramatiq", "dramatiq", peer=True),
    "litserve": Contender("LitServe (not durable)", "litserve", peer=True, durable=False),
    "mosec": Contender("mosec (not durable)", "mosec", peer=True, durable=False),
}
