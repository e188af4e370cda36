"""The setting `reload`: replace a queue's instances whenever its handler's source changes."""

from dataclasses import replace
from importlib.util import cache_from_source
from pathlib import Path

import structlog
from watchfiles import PythonFilter, awatch

from ...base.errors import StartError
from .placements import Placements
from .replacement import Replacement


async def watch_source(placements: Placements) -> None:
    """Run until cancelled. If the new code cannot load, the old goes on serving."""
    log = structlog.get_logger().bind(queue=placements.queue)
    await placements.until(lambda: placements.has_started and bool(placements.source_folders))
    while folders := placements.source_folders:
        log.info("watching_source", folders=",".join(folders))
        async for changes in awatch(*folders, watch_filter=PythonFilter(), recursive=False):
            for _, path in changes:
                _drop_bytecode(path)
            try:
                await _replace(placements)
                log.info("source_reloaded")
            except StartError as error:
                log.error("source_not_reloaded", reason=str(error))
            if placements.source_folders != folders:
                break


def _drop_bytecode(source: str) -> None:
    """Python would take it for fresh after an edit that kept the size, within the same second."""
    Path(cache_from_source(source)).unlink(missing_ok=True)


async def _replace(placements: Placements) -> None:
    async with placements.changing:
        with Replacement(placements, replace(placements.model, is_edited=True)) as replacement:
            await replacement.load()
            await replacement.retire_old()
