import asyncio
import math
import time

import pytest

from jitney.base.timeouts import ReusedTimeout


async def wait(timeout, limit_s, for_s):
    with timeout.at(time.monotonic() + limit_s):
        await asyncio.sleep(for_s)


def test_a_short_timeout_holds_after_a_long_one():
    async def main():
        timeout = ReusedTimeout()
        await wait(timeout, 1000, 0)
        with pytest.raises(TimeoutError):
            await wait(timeout, 0.01, 1000)

    asyncio.run(main())


@pytest.mark.parametrize("limit_s", [1000, math.inf])
def test_an_earlier_waits_timer_does_not_end_a_later_wait(limit_s):
    async def main():
        timeout = ReusedTimeout()
        with timeout.at(time.monotonic() + 0.01):
            pass
        await wait(timeout, limit_s, 0.05)

    asyncio.run(main())


def test_a_cancel_that_comes_with_the_timeout_is_not_swallowed():
    async def main():
        task = asyncio.create_task(wait(ReusedTimeout(), 0, 1000))
        await asyncio.sleep(0)
        asyncio.get_running_loop().call_soon(task.cancel)
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
