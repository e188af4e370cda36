"""With many inputs, a wrong option refuses each of them in its place, as any other refusal does."""

import asyncio

import pytest

from jitney import AsyncQueue, TaskRejected

WRONG = pytest.mark.parametrize("options", [{"priority": "urgent"}, {"nope": 1}], ids=str)


@WRONG
def test_submit_many_tells_that_every_input_was_refused(rig, options):
    with pytest.raises(TaskRejected, match="2 of 2 inputs were refused") as caught:
        rig.queue().submit_many(["a", "b"], **options)
    codes = {index: error.code for index, error in caught.value.refused.items()}
    assert (caught.value.admitted, codes) == ({}, {0: "invalid_task", 1: "invalid_task"})
    assert rig.key_names() == set()


@WRONG
def test_map_yields_a_refusal_for_each_input_if_it_returns_exceptions(rig, options):
    outputs = rig.queue().map(range(5), window=2, return_exceptions=True, **options)
    assert [error.code for error in outputs] == ["invalid_task"] * 5


def test_map_raises_in_the_place_of_its_first_output(rig):
    outputs = rig.queue().map(range(5), priority="urgent")
    with pytest.raises(TaskRejected, match="priority must be"):
        next(outputs)


def test_the_asynchronous_twin_refuses_each_input_too(rig):
    async def main():
        async with AsyncQueue("q", rig.url) as queue:
            with pytest.raises(TaskRejected) as caught:
                await queue.submit_many([1, 2], size=0)
            outputs = queue.map([1, 2], return_exceptions=True, size=0)
            return [*caught.value.refused], [error.code async for error in outputs]

    assert asyncio.run(main()) == ([0, 1], ["invalid_task"] * 2)
