import os

import pytest

from support.celery_rig import CeleryRig


@pytest.fixture(scope="module", autouse=True)
def _no_outside_servers():
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ:
            if name.upper().startswith(("CELERY_", "FLOWER_", "JITNEY_")):
                patch.delenv(name)
        yield


@pytest.fixture
def rig(tmp_path):
    rig = CeleryRig(tmp_path)
    yield rig
    rig.close()


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    rig = CeleryRig(tmp_path_factory.mktemp("rig"))
    yield rig
    rig.close()
