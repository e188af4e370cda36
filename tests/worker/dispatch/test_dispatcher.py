"""What a dispatcher reports of its instances."""

from types import SimpleNamespace
from unittest.mock import Mock

from jitney.config import QueueSettings, Settings
from jitney.worker.dispatch.dispatcher import Dispatcher
from jitney.worker.instances.supervisor import Instance


def test_instances_are_listed_by_number_whichever_has_loaded_first():
    queue = QueueSettings(handler="module:function")
    config = SimpleNamespace(queues={"q": queue}, settings=Settings())
    dispatcher = Dispatcher("q", config, Mock(), [], Mock(), turns=None, throttle=None)
    for id_ in ("w/10", "w/2", "w/0"):
        dispatcher.instance_ready(Instance(id_, "cpu", queue, cpu_sharers=1, ready=True))
    assert [one.id for one in dispatcher.instance_counts()] == ["w/0", "w/2", "w/10"]
