"""A large output is copied no more often than it must be. These count allocations, not time."""

import tracemalloc

import numpy as np
import pytest

from jitney.base.engine import Chunk, Report
from jitney.base.values import codec
from jitney.worker import messages

SIZE = 8 * 2**20


def copies_made_by(work):
    tracemalloc.start()
    try:
        return work(), round(tracemalloc.get_traced_memory()[1] / SIZE)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.arange(SIZE // 4, dtype="f4").reshape(2, -1),
        lambda: np.arange(SIZE // 4, dtype=">i4").reshape(2, -1).T,
        lambda: np.ones(SIZE, dtype=bool),
    ],
)
def test_a_large_array_is_encoded_as_a_small_one_is(make):
    assert codec.encode(make()) == codec.encode([make()])[1:]


def test_a_large_array_is_encoded_with_one_copy():
    rows = np.ones((1, SIZE), dtype="u1")
    assert copies_made_by(lambda: codec.encode_all(rows, "msgpack"))[1] == 1


@pytest.mark.parametrize("piece", [7919, 2**18])
def test_large_outputs_and_chunks_cross_the_socket_with_one_copy(piece):
    def report():
        outputs = {3: b"a" * (SIZE // 2), 1: b"small", 2: b"b" * (SIZE // 4)}
        return Report(outputs, chunks=[Chunk(1, b"tiny"), Chunk(2, b"c" * (SIZE // 4))])

    sent = report()
    parts = [messages.frame(messages.Payload(len(p))) + p for p in messages.detach_payloads(sent)]
    wire = b"".join([*parts, messages.frame(sent), messages.frame(Report({4: b"next"}))])
    reader, starts = messages.Reader(), range(0, len(wire), piece)
    read, copies = copies_made_by(
        lambda: [message for at in starts for message in reader.feed(wire[at : at + piece])]
    )
    assert (read, copies) == ([report(), Report({4: b"next"})], 1)
