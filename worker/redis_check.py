"""A worker's check, as it starts, that the Redis of each of its queues keeps what it accepts."""

import asyncio
from contextlib import closing, suppress

import structlog

from ..base.errors import BrokerUnavailable, StartError
from ..broker.redis.connection import Connection
from ..broker.redis.errors import RedisNotReady, RedisRefuses
from ..broker.redis.server_check import check_server
from ..broker.redis.url import RedisUrl
from ..config import WorkerConfig

log = structlog.get_logger()

_ASK_AGAIN_S = 0.2


class RedisCheck:
    """A server that cannot serve yet is checked once it can. Meanwhile, the models load."""

    def __init__(self, config: WorkerConfig) -> None:
        self._settings = config.settings
        is_cluster = RedisUrl(config.settings.redis_url).kind == "cluster"
        # Only in a Cluster can two queues lie on different servers.
        self._unchecked = list(config.queues)[: None if is_cluster else 1]
        self._warned: list[dict[str, str]] = []

    def run(self) -> None:
        """Check each server that is ready. Raises a JitneyError if one cannot be used."""
        for queue in list(self._unchecked):
            with (
                suppress(RedisNotReady),
                closing(Connection(self._settings.redis_url, queue)) as connection,
            ):
                warning = check_server(connection, self._settings.allow_volatile_redis)
                self._unchecked.remove(queue)
                if warning and warning not in self._warned:
                    self._warned.append(warning)
                    log.warning(**warning)

    async def finish(self, stop: asyncio.Event) -> None:
        """Check the other servers as they become ready. Raises StartError if one is refused."""
        while self._unchecked and not stop.is_set():
            try:
                await asyncio.to_thread(self.run)
            except RedisRefuses as error:
                raise StartError(str(error)) from None
            except BrokerUnavailable:
                pass  # The queue's own loop reports the outage.
            await asyncio.sleep(_ASK_AGAIN_S)
