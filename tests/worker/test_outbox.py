import pytest

from jitney.base.engine import Chunk
from jitney.config import QueueSettings
from jitney.scheduler import Batch
from jitney.worker.reports import Reports
from support.hand import Hand


@pytest.mark.parametrize(("streams", "running"), [(False, [0, 1]), (True, [2, 2])])
def test_a_start_goes_with_the_second_round_trip_or_with_the_first_chunk(rig, streams, running):
    hand = Hand(rig.url)
    rig.queue().submit_many(list("ab"), stream=True)
    first, brief = tasks = hand.pull()
    reports, batch = (
        Reports(hand.consumer, QueueSettings()),
        Batch(1, "w/0", {t.key: t for t in tasks}, "full"),
    )
    reports.start(batch)
    if streams:
        reports.chunk(first, Chunk(first.key, b"\x01"))
    seen = []
    for _ in running:
        hand.run(reports.seal())
        reports.delivered()
        batch.tasks.pop(brief.key, None)
        seen.append(rig.figures().running)
    assert (seen, bool(reports)) == (running, False)
