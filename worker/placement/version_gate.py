"""Keeps two versions of a model from serving one queue at once, under `mixed_versions = refuse`."""

from collections.abc import Sequence

from ...base.records import Rival
from ...config import QueueSettings
from ..instances.supervisor import Instance


class VersionGate:
    """Holds the version that a worker claims with each heartbeat, and what Redis has answered.

    An instance serves only once Redis has granted its version. A worker keeps its claim while its
    instances are unloaded. With no version, or if versions may mix, the gate is always open.
    """

    def __init__(self, queue: str, settings: QueueSettings) -> None:
        self.version = settings.model_version or ""
        self.is_exclusive = settings.refuses_mixed_versions
        self._queue = queue
        self._answered = ""
        self._rival: Rival | None = None
        self._stray: Instance | None = None
        """An instance that has loaded a different version from those that already serve."""

    @property
    def is_settled(self) -> bool:
        return not (self.is_exclusive and self.version) or self._answered == self.version

    @property
    def is_refused(self) -> bool:
        return self._rival is not None and self._answered == self.version

    @property
    def conflict(self) -> str:
        """Why an instance may not serve, and how to change over; or ""."""
        if self._rival and self.is_refused:
            ours, (worker, theirs) = self.version, self._rival
        elif self._stray:
            ours, worker, theirs = self._stray.version, "this one", self.version
        else:
            return ""
        return (
            f"this worker has loaded model version {ours}, but the queue {self._queue!r} is served "
            f"with {theirs} (worker: {worker}), and mixed_versions is refuse. To change over, run "
            f"`jitney reload {self._queue}` with the new --model or --model-version first, or stop "
            "the other workers; to serve both, set mixed_versions to allow"
        )

    def answered(self, version: str, rival: Rival | None) -> bool:
        """Record Redis's answer to a claim. Returns whether it is news."""
        is_news = (version, rival) != (self._answered, self._rival)
        self._answered, self._rival = version, rival
        return is_news

    def admit(self, instances: Sequence[Instance]) -> list[Instance]:
        """Select the instances that have loaded and may begin to serve now."""
        waiting = [one for one in instances if one.loaded and not (one.ready or one.closing)]
        if waiting and not (self.is_exclusive and any(one.ready for one in instances)):
            self.version = waiting[-1].version
        if not self.is_exclusive:
            return waiting
        self._stray = next((one for one in waiting if one.version != self.version), None)
        if self.is_refused or not self.is_settled:
            return []
        return [one for one in waiting if one.version == self.version]
