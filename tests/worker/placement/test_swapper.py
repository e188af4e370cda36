import asyncio

from jitney.config import Settings
from jitney.scheduler.swapping import InstanceState
from jitney.worker.placement.swapper import Swapper


class OneInstance:
    """A queue's placements, which count how often they are asked."""

    def __init__(self, swapper, name):
        self.state, self.asked = InstanceState(name, "w/0", "unloaded", has_work=False), 0
        swapper.add(self)

    def states(self):
        self.asked += 1
        return [("cuda:0", self.state)]

    def load(self, *_):
        self.state = self.state._replace(state="loading")


def test_an_unloaded_queue_is_left_out_of_other_queues_plans_until_it_has_work():
    async def main():
        swapper = Swapper(Settings(max_loaded=2))
        busy, idle = OneInstance(swapper, "busy"), OneInstance(swapper, "idle")

        async def change(queue, has_work):
            queue.state = queue.state._replace(has_work=has_work)
            swapper.wake(queue)
            await asyncio.sleep(0.001)  # The swapper's timer is due before this one.

        await change(idle, False)
        for has_work in (True, False, True):
            await change(busy, has_work)
        assert idle.asked == 1
        await change(idle, True)
        assert idle.state.state == "loading"

    asyncio.run(main())
