"""The base of the classes through which an operator works on one queue."""

from ...config import ClientSettings
from ..keys import Keys
from ..redis.calls import Call, T
from ..redis.connection import Connection


class AdminSession:
    """A queue's keys, and a blocking connection to its server.

    A `patient` session retries through an outage for `redis_retry_s`. Any other raises at once.
    """

    def __init__(self, settings: ClientSettings, queue: str, patient: bool = True) -> None:
        self._keys = Keys(queue)
        self._connection = Connection(settings.redis_url, queue)
        self._retry_s = settings.redis_retry_s if patient else 0

    def close(self) -> None:
        self._connection.close()

    def _call(self, call: Call[T]) -> T:
        return self._connection.call(call, self._retry_s)
