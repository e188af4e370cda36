import os

import pytest

from jitney.broker.admin.discovery import find_queues
from support.celery_rig import CeleryRig


@pytest.fixture(scope="module", autouse=True)
def _no_outside_servers():
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ:
            if name.upper().startswith(("CELERY_", "FLOWER_", "JITNEY_")):
                patch.delenv(name)
        yield


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    rig = CeleryRig(tmp_path_factory.mktemp("rig"))
    yield rig
    rig.close()


@pytest.fixture
def rig(shared_rig, app):
    """The module's rig, as its `app` has set it up. A test must leave nothing undelivered."""
    yield shared_rig
    for queue in find_queues(shared_rig.url):
        shared_rig.assert_delivered(queue)
