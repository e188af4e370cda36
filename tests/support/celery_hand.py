"""A bridge's Redis side, driven by hand."""

from jitney.bridge.messages import Rules, read_message
from jitney.broker.celery import results, tasks
from jitney.broker.celery.lists import Taken

from .hand import Hand


class CeleryHand(Hand):
    def admit(self, *messages, cancel=False):
        """Returns the verdict on each."""
        read = [read_message(Taken(0, one.encode()), Rules(2**24)).task for one in messages]
        return tasks.admit(self.consumer.keys, read, self.connection.call, cancel).verdicts

    def claim(self, lease_s=1000):
        return self.connection.call(results.claim(self.consumer.keys, lease_s))

    def acknowledge(self, claim, index=-1, puts_off=False):
        """Up to the reply at that index. Returns whether the claim has any left."""
        through = claim.replies[index].serial
        return self.connection.call(
            results.acknowledge(self.consumer.keys, claim, through, 1000, puts_off)
        )

    def deliver(self):
        """Take all results that are due, as if they had reached the backend."""
        replies = []
        while claim := self.claim():
            replies += claim.replies
            self.acknowledge(claim)
        return replies
