"""Results of several model versions, and workers that are driven by hand to give them."""

from jitney.base.records import Ending, Run
from jitney.broker.consumer import steps

from .hand import Hand


def exclusive(version, earlier=""):
    """The fields with which a queue that refuses mixed versions states one."""
    fields = {"model_version": version, "exclusive_version": f"0={version}"}
    return {
        name: value for name, value in (fields | {"earlier_versions": earlier}).items() if value
    }


AGREEING = {
    "one version": [exclusive("v1"), exclusive("v1")],
    "versions may mix": [{"model_version": "v1"}, {"model_version": "v2"}],
    "no version": [exclusive(""), exclusive("")],
    "stages differ from each other": [exclusive("v1", "2=a 1=b"), exclusive("v1", "2=a 1=b")],
    "a stage begins to refuse": [exclusive("v1"), exclusive("v1", "1=a")],
}
CONFLICTING = {
    "another version": (exclusive("v1"), exclusive("v2"), "from v1 to v2, and"),
    "a longer version": (exclusive('a=",1'), exclusive('a=",12'), 'from a=",1 to a=",12, and'),
    "a version is lost": (exclusive("v1"), exclusive(""), "from v1 to none, and"),
    "an earlier stage": (
        exclusive("v1", "2=a 1=b"),
        exclusive("v1", "2=a 1=c"),
        "from b to c at an earlier stage",
    ),
}


class VersionedHand(Hand):
    """It refuses mixed versions unless it is told otherwise."""

    def __init__(self, url, **settings):
        super().__init__(url, **{"mixed_versions": "refuse"} | settings)

    def serve_as(self, version, room=32):
        """Echo some inputs as that version. Returns how many."""
        tasks = self.pull(room)
        run = Run("w/0", 0.0, 0.0, len(tasks), version, self.settings.refuses_mixed_versions)
        self.report(steps.finish([Ending(task, task.input, run) for task in tasks]))
        return len(tasks)
