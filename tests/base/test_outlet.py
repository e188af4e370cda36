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
