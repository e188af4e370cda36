"""What a worker and the process of the Celery app say to each other, as msgpack."""

from msgspec import Struct

from ..app_profile import AppProfile
from ..results.canvas import Origin


class Load(Struct):
    """The worker's first message. It is answered once the app is imported."""

    app: str
    redis_url: str
    broker_url: str | None
    backend_url: str | None
    profile: AppProfile | None
    """What the first import said. A later one must keep to it, as the worker does."""


class Conclude(Struct):
    """Asks for `Canvas.conclude`."""

    origin: Origin
    task: str
    """Its id, request and outcome, as a list in Celery's JSON."""


class Answer(Struct):
    """The process sends one for each message."""

    error: str = ""
    """Why the app cannot be loaded, or the type of the error that broke the task's canvas."""
    is_outage: bool = False
    """Redis did not take what was sent, so the task must be concluded again later."""
    callback_errors: list[str] = []
    """The type of what each failing error callback has raised."""
    profile: AppProfile | None = None
    """In the answer to a Load that has succeeded."""
