"""Replaces all the instances of one queue in one worker, and can be given up until they serve."""

import asyncio
from typing import Self

from ...base.errors import StartError
from .placements import Model, Placement, Placements


class Replacement:
    """New instances on standby beside the old. Its user holds the placements' lock.

    On leaving its `with` block, the new ones serve if `retire_old` has begun. If not, they are
    dropped, and the old ones go on.
    """

    def __init__(self, placements: Placements, model: Model) -> None:
        self._placements = placements
        self._model = model
        self._old = placements.current()
        self._new = [placements.add(one.device, model, "standby") for one in self._old]
        self._is_retired = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_retired:
            self._serve(self._new)
        else:
            self._placements.dismiss(self._new)
            self._serve(self._old)

    @property
    def version(self) -> str:
        return next((one.version for one in self._new if one.version), "")

    async def load(self) -> None:
        """Load as many as are loaded now, and one at least. Raises StartError if any cannot."""
        pairs = list(zip(self._old, self._new, strict=True))
        if self._placements.on_demand:
            pairs = [(old, new) for old, new in pairs if old.instance] or pairs[:1]
        try:
            async with asyncio.TaskGroup() as loads:
                for old, new in pairs:
                    loads.create_task(self._load(old, new))
        except* StartError as errors:
            raise errors.exceptions[0] from None

    async def retire_old(self) -> None:
        """Return once the old instances have ended. If versions may mix, the new serve at once."""
        self._is_retired, self._placements.model = True, self._model
        if not self._placements.gate.is_exclusive:
            self._serve(self._new)
        await self._placements.remove(self._old)
        self._placements.gate.version = self.version

    async def _load(self, old: Placement, new: Placement) -> None:
        fits = self._placements.swapper.has_room(new.device) and not self._fills(new.device)
        if fits:
            await self._try(new)
        if not fits or (new.error and new.error.out_of_memory):
            await self._suspend(old)
            await self._try(new)
        if new.error:
            raise StartError(new.error.reason)

    def _fills(self, device: str) -> bool:
        """The old model's cache has taken the memory that the new one's would need.

        So it is with `generate` that has no cap, and with most servers, such as vLLM.
        """
        settings = self._model.settings
        has_no_cap = settings.generates and not settings.max_cache_tokens
        return (has_no_cap or settings.starts_server) and device != "cpu"

    async def _try(self, new: Placement) -> None:
        new.must_load, new.backs_off, new.error = True, False, None
        self._placements.advance()
        await self._placements.until(lambda: not new.must_load)

    async def _suspend(self, old: Placement) -> None:
        old.role = "suspended"
        self._placements.supervisor.close([old.instance] if old.instance else [])
        await self._placements.until(lambda: not old.instance)

    def _serve(self, placements: list[Placement]) -> None:
        for placement in placements:
            if placement.role != "leaving":
                placement.role = "serving"
        self._placements.advance()
