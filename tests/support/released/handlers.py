"""Handlers that leave work unfinished, and their counterparts that finish it."""

from jitney import Retry

from ..handlers import note, obey, wait_for_gate


def retry_at_the_stop(inputs):
    """Runs until its worker is stopping, and then asks for another attempt at every task."""
    note("calls", [str(one) for one in inputs])
    wait_for_gate("stop")
    return [Retry(delay=0.5)] * len(inputs)


def noted(texts):
    note("calls", texts)
    return texts


def vectors(texts):
    note("calls", texts)
    return [[len(obey(text)), 0.5] for text in texts]


def vectors_but_for_one(texts):
    """Puts off the text "late" for longer than any test takes."""
    outputs = zip(texts, vectors(texts), strict=True)
    return [Retry(delay=10_000) if text == "late" else output for text, output in outputs]
