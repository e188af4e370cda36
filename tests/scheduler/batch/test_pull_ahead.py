"""A worker before an endless backlog, some way from Redis, on a virtual clock."""

import math

import pytest

from jitney.scheduler.batch.pull_ahead import MAX_BATCHES
from support.clockwork import Clockwork

SIZE = 4


class Distant:
    """Round trips go one at a time, and each brings the room that the worker had when it began."""

    def __init__(self, instances="0", size=SIZE, payload=b""):
        self.clock = Clockwork(size, instances=instances)
        self.scheduler = self.clock.scheduler
        self.handed_back, self._payload = [], payload
        self._ends, self._round_trip = {}, None

    def run(self, seconds, round_trip_s, batch_s):
        """Returns the share of the time that the instances ran, and the most batches held."""
        clock, scheduler = self.clock, self.scheduler
        until, finished, most_held = clock.now + seconds, [], 0
        while clock.now < until:
            self._round_trip = self._round_trip or (
                clock.now + round_trip_s,
                scheduler.demand().room,
            )
            for at, instance, _ in clock.started:
                self._ends[instance] = at + batch_s
            clock.started.clear()
            clock.now = min([self._round_trip[0], *self._ends.values()])
            if ended := [instance for instance, at in self._ends.items() if at <= clock.now]:
                finished += map(self._ends.pop, ended)
                clock.finish(*ended)
            else:
                clock.arrive(*(clock.task(input=self._payload) for _ in range(self._round_trip[1])))
                self.handed_back += scheduler.record_round_trip(round_trip_s, clock.now)
                self._round_trip = None
            most_held = max(most_held, len(list(scheduler.held())))
        instances = len(scheduler.demand().pinned_room)
        return len(finished) * batch_s / seconds / instances, most_held / SIZE / instances


@pytest.mark.parametrize("instances", ["0", "012"])
@pytest.mark.parametrize("round_trip_s", [0.004, 0.005, 0.02, 0.07])
@pytest.mark.parametrize("batch_s", [0.01, 0.033, 0.5])
def test_the_device_stays_busy_with_no_more_held_than_the_distance_needs(
    instances, round_trip_s, batch_s
):
    worker = Distant(instances)
    worker.run(1, round_trip_s, batch_s)
    busy, held = worker.run(100 * batch_s, round_trip_s, batch_s)
    assert busy >= 0.98
    assert held <= 1 + math.ceil(2 * round_trip_s / batch_s + 1e-6)
    assert not worker.handed_back


@pytest.mark.parametrize("batch_s", [0.0001, 0.01])
def test_with_redis_near_two_batches_are_held_even_if_some_round_trips_are_slow(batch_s):
    worker = Distant()
    assert [worker.run(0.2, round_trip_s, batch_s)[1] for round_trip_s in (0.001, 0.02, 0.001)] == [
        2,
        2,
        2,
    ]


def test_however_quick_the_batches_are_only_so_many_are_held():
    assert Distant().run(1, 0.05, 0.0002)[1] == 2 + MAX_BATCHES


def test_large_batches_and_large_inputs_are_not_pulled_far_ahead():
    for worker, most in ((Distant(size=2048), 4 * 2048), (Distant(payload=bytes(2**23)), 6 * SIZE)):
        assert worker.run(0.3, 0.02, 0.01)[1] * SIZE <= most


def test_when_batches_become_slow_what_was_pulled_ahead_goes_back_newest_first():
    worker = Distant()
    worker.run(1, 0.05, 0.01)
    worker.run(1, 0.05, 60)
    held = [task.ticket for task in worker.scheduler.held()]
    assert len(held) <= 3 * SIZE
    assert max(held) < min(task.ticket for task in worker.handed_back)


def test_all_that_was_pulled_ahead_can_go_to_an_idle_worker():
    worker = Distant()
    assert worker.run(1, 0.05, 0.01)[1] > 8
    worker.scheduler.surplus(worker.clock.now)
    assert len(list(worker.scheduler.held())) == SIZE
