import os
import threading

from jitney.base.outlet import Outlet


def test_a_full_outlet_still_takes_anothers_notice_of_dropped_lines():
    (full_end, full_fd), (other_end, other_fd) = os.pipe(), os.pipe()
    told = threading.Event()
    full = Outlet(full_fd, lambda _: None)
    other = Outlet(other_fd, lambda _: full.write(b"lines were dropped\n") and told.set())
    for outlet in (full, other):
        outlet.write(b"\n" * 2**20)
    other.write(b"one too many\n")
    with os.fdopen(other_end, "rb") as reader:
        reader.read(2**20)
    assert told.wait(60)
    assert (other.dropped, full.dropped) == (1, 0)
    os.close(full_end)


def test_lines_that_wait_come_whole_and_in_order():
    lines = [b"%d %s\n" % (number, b"x" * (number % 7) ** 5) for number in range(200)]
    end, fd = os.pipe()
    outlet = Outlet(fd, lambda _: None)
    for line in lines:
        outlet.write(line)
    with os.fdopen(end, "rb") as reader:
        assert [reader.readline() for _ in lines] == lines
    outlet.finish()
    os.close(fd)
