"""The outputs of one `map` are of one model version where their queue refuses to mix."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitney import AsyncQueue, ModelVersionChanged
from support.versions import VersionedHand
from support.waiting import until


def blocking(rig, outputs):
    outputs.extend(rig.queue().map(range(10), return_exceptions=True, timeout=60))


def asynchronous(rig, outputs):
    async def main():
        async with AsyncQueue("q", rig.url) as queue:
            async for output in queue.map(range(10), return_exceptions=True, timeout=60):
                outputs.append(output)

    asyncio.run(main())


def map_over_a_change(rig, run, outputs, mixed_versions, new_rows):
    hand = VersionedHand(rig.url, mixed_versions=mixed_versions)
    with ThreadPoolExecutor(1) as pool:
        mapping = pool.submit(run, rig, outputs)
        until(lambda: rig.figures().waiting == 10)
        hand.serve_as("v1", 4)
        hand.serve_as("v2", new_rows)
        mapping.result()


@pytest.mark.parametrize("run", [blocking, asynchronous])
def test_it_stops_before_the_first_output_of_another_version(rig, run):
    outputs = []
    with pytest.raises(ModelVersionChanged, match="from v1 to v2"):
        map_over_a_change(rig, run, outputs, "refuse", new_rows=2)
    assert outputs == [0, 1, 2, 3]
    rig.assert_drained()


def test_it_goes_on_where_versions_may_mix(rig):
    outputs = []
    map_over_a_change(rig, blocking, outputs, "allow", new_rows=6)
    assert outputs == [*range(10)]
