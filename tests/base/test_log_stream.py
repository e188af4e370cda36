import os
import threading

from jitney.base.log_stream import LogStream


def test_a_full_stream_still_takes_anothers_notice_of_dropped_lines():
    (full_end, full_fd), (other_end, other_fd) = os.pipe(), os.pipe()
    told = threading.Event()
    full = LogStream(full_fd, lambda _: None)
    other = LogStream(other_fd, lambda _: full.write(b"lines were dropped\n") and told.set())
    for stream in (full, other):
        stream.write(b"\n" * 2**20)
    other.write(b"one too many\n")
    with os.fdopen(other_end, "rb") as reader:
        reader.read(2**20)
    assert told.wait(60)
    assert (other.dropped, full.dropped) == (1, 0)
    os.close(full_end)


def test_lines_that_wait_come_whole_and_in_order():
    lines = [b"%d %s\n" % (number, b"x" * (number % 7) ** 5) for number in range(200)]
    end, fd = os.pipe()
    stream = LogStream(fd, lambda _: None)
    for line in lines:
        stream.write(line)
    with os.fdopen(end, "rb") as reader:
        assert [reader.readline() for _ in lines] == lines
    stream.finish()
    os.close(fd)
