import asyncio

from jitney import AsyncQueue, QueueFull
from jitney.config import ClientSettings
from jitney.gateway.sending import submit_all
from support.layout import PAGE_BYTES


def test_an_outage_midway_keeps_the_tasks_that_redis_may_have_taken(rig):
    proxy = rig.proxy()
    proxy.lose_reply_if = lambda request, reply: b"second page" in request
    client = AsyncQueue("q", ClientSettings(redis_url=proxy.url, redis_retry_s=0))
    # Each of the first two fills a round trip.
    values = [text * (PAGE_BYTES // 10) for text in ("first page ", "second page")] + ["unsent"] * 7
    outcomes = asyncio.run(submit_all(client, values, {}, ""))
    assert [isinstance(one, QueueFull) for one in outcomes] == [False] * 2 + [True] * 7
    assert rig.figures().waiting == 2
