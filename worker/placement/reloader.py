"""A worker's part in `jitney reload`. broker/lua/lib/reload.lua describes the fleet's."""

import asyncio

import structlog

from ...base.errors import StartError
from ...base.records import ModelState, Reload, ReloadStep, Step
from ...config import QueueSettings
from ...config.applicability import SharingQueueSettings
from .placements import Model, Placements
from .replacement import Replacement

_NAMED_BY_COMMAND = (
    "proxy's command decides which model its server loads, so --model cannot change it; "
    "change the command, and restart the worker"
)


class Reloader:
    """Follows the reload that Redis has for one queue, and reports each step with a heartbeat."""

    def __init__(self, placements: Placements, background: asyncio.TaskGroup) -> None:
        self._placements = placements
        self._background = background
        self._log = structlog.get_logger().bind(queue=placements.queue)
        self._id = self._phase = ""
        self._step = ReloadStep()
        self._task: asyncio.Task[None] | None = None

    @property
    def state(self) -> ModelState:
        gate = self._placements.gate
        identity = self._placements.model.identity(gate.version)
        return ModelState(gate.version, gate.is_exclusive, self._id, self._step, identity)

    def follow(self, reload: Reload | None) -> None:
        """Take in what a heartbeat has brought. A newer reload ends the one before it."""
        id_, phase = (reload.id, reload.phase) if reload else ("", "failed")
        if (id_, phase) == (self._id, self._phase):
            return
        if id_ != self._id or phase == "failed":
            self.give_up()
        if reload and id_ != self._id and phase != "failed" and not self._placements.is_stopping:
            self._step = ReloadStep()
            self._task = self._background.create_task(self._carry_out(reload))
        self._id, self._phase = id_, phase
        self._placements.advance()

    def give_up(self) -> None:
        if self._task:
            self._task.cancel()

    async def _carry_out(self, reload: Reload) -> None:
        placements = self._placements
        await placements.until(lambda: placements.has_started)
        if reload.model and placements.model.settings.starts_server:
            self._report("failed", error=_NAMED_BY_COMMAND)
            return
        async with placements.changing:
            model = Model(_changed(placements.model.settings, reload))
            with Replacement(placements, model) as replacement:
                self._report("loading")
                try:
                    await replacement.load()
                except StartError as error:
                    self._report("failed", error=str(error))
                    return
                self._report("loaded", replacement.version)
                await placements.until(lambda: self._phase in ("switching", "done"))
                await replacement.retire_old()
                self._report("switched", replacement.version)
                await placements.until(lambda: self._phase == "done")
            await placements.until(lambda: placements.gate.is_settled)
            self._report("done", replacement.version)

    def _report(self, step: Step, version: str = "", error: str = "") -> None:
        self._step = ReloadStep(step, version, error, self._placements.gate.is_exclusive)
        if error:
            self._log.error("reloading", step=step, reason=error)
        else:
            self._log.info("reloading", step=step)
        self._placements.advance()


def _changed(settings: QueueSettings, reload: Reload) -> QueueSettings:
    """A version that was given for the old model does not pass to another."""
    changes: dict[str, object] = {}
    if reload.model:
        options = {name: value for name, value in settings.options.items() if name != "model"}
        changes = {"model": reload.model, "options": options, "model_version": None}
        if isinstance(settings, SharingQueueSettings):
            changes["shared_arguments"] = settings.shared_arguments | {"model": []}
    if reload.model_version:
        changes["model_version"] = reload.model_version
    return settings.model_copy(update=changes)
