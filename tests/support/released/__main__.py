"""Write each kind in a folder of its own, and print as JSON the ids that its test will need."""

import json
import sys
from contextlib import chdir
from pathlib import Path

import jitney

from . import celery_state, datasets, in_flight, mixed_fleet, tasks

_IN_EVERY_RELEASE = [
    tasks.waiting,
    tasks.inbox,
    tasks.held,
    tasks.handed_back,
    tasks.delayed,
    tasks.attempts,
    tasks.results,
    tasks.chunks,
    tasks.dead_letters,
    tasks.suspect,
    tasks.odd_names,
    tasks.limits,
    datasets.resume_files,
    celery_state.admitted,
    celery_state.canvases,
    celery_state.undelivered,
    celery_state.revoked,
    celery_state.in_mid_move,
]
_SINCE_0_2_0 = [
    tasks.pause,
    tasks.reload,
    tasks.chains,
    tasks.notices,
    datasets.packed_rows,
    datasets.rows_handed_back,
    datasets.running_job,
    datasets.versioned_jobs,
    datasets.jobs,
    datasets.job_chain,
    datasets.long_job,
    datasets.batches,
    in_flight.between_stages,
    in_flight.cancel,
    in_flight.unacknowledged,
    in_flight.uncollected,
    celery_state.error_callback,
    mixed_fleet.reclaimed_rows,
    mixed_fleet.cancelled_chain,
]
_KINDS = {"0.1.0": _IN_EVERY_RELEASE, "0.2.0": _IN_EVERY_RELEASE + _SINCE_0_2_0}

version, source = sys.argv[1:]
assert Path(jitney.__file__).is_relative_to(source), jitney.__file__
ids = {}
for write in _KINDS[version]:
    Path(write.__name__).mkdir()
    with chdir(write.__name__):
        ids[write.__name__] = write(version)
print(json.dumps(ids))
