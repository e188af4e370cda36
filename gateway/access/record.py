"""The facts of one request, which any code that serves it can add to."""

from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(slots=True)
class RequestRecord:
    """What is told of a request. It holds no input, no key, and no text of unbounded length."""

    request_id: str
    method: str
    traceparent: str = ""
    route: str | None = None
    """The template, such as /queues/{queue}/tasks, or None if the path fits no route."""
    status: int = 0
    code: str | None = None
    """The error's, if the answer is one."""
    seconds: float = 0.0
    tenant: str | None = None
    queue: str | None = None
    is_served: bool = False
    """Whether a worker has served the queue, so that its name is not just a caller's choice."""
    answer_headers: dict[str, str] = field(default_factory=dict)
    """What the answer is to have besides its own, in whichever way it is made."""


current_request: ContextVar[RequestRecord] = ContextVar("jitney_request")
