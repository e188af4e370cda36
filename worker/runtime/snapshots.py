"""Loads a built-in's model from the very files that its worker has loaded before, without the Hub.

The Hub's cache keeps each revision of a model in a folder of its own, which it calls a snapshot.
"""

from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError

from ...base.errors import StartError, first_line
from ..messages import Snapshot


def restored(snapshot: Snapshot, warn: Callable[[str], None]) -> Snapshot | None:
    """The snapshot, once any files that have left the cache are fetched again.

    None if the Hub no longer has that revision, so that only its latest can be loaded.
    """
    folder = Path(snapshot.folder)
    revision, cache = folder.name, folder.parents[2]
    what = f"the revision {revision} of {snapshot.repository}"
    try:
        for file in snapshot.files:
            if not (folder / file).exists():
                hf_hub_download(snapshot.repository, file, revision=revision, cache_dir=cache)
    except (RevisionNotFoundError, RemoteEntryNotFoundError):
        warn(f"{what} is gone from the cache and from the Hub, so the latest one is loaded")
        return None
    except Exception as error:
        reason = first_line(error.__cause__ or error)
        raise StartError(f"{what} has left the cache, and cannot be fetched: {reason}") from error
    return snapshot


@contextmanager
def reading_from(snapshot: Snapshot, name: str) -> Iterator[None]:
    """Within the block, the model's `name` is a relative path to the snapshot.

    The model libraries take a folder before they ask the Hub. They are not just given the folder's
    own path, since transformers picks some tokenisers by the name, and messages quote it.
    """
    with TemporaryDirectory() as here, chdir(here):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(snapshot.folder)
        # sentence-transformers asks the Hub about a folder too, for its model card. Only an
        # adapter may need the Hub, for a base model that is not in its snapshot.
        was_offline = constants.HF_HUB_OFFLINE
        constants.HF_HUB_OFFLINE |= "adapter_config.json" not in snapshot.files
        try:
            yield
        finally:
            constants.HF_HUB_OFFLINE = was_offline
