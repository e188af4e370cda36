"""The bodies of the task routes. Only types are checked here: the client judges the values."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec
from pydantic import ConfigDict, Field, create_model

from ..base.errors import TaskRejected
from ..base.options import ALIASES, GIVEN_TYPES, RULES
from .errors import ApiError, shorten
from .http.shapes import Shape
from .limits import MAX_INPUTS


def _option_fields() -> dict[str, Any]:
    """Each option that a caller may give, in each of its spellings, as a field of a body."""
    fields = {}
    for name, given_type in GIVEN_TYPES.items():
        rule = RULES[name]
        annotation = Literal[rule.choices] | None if rule.choices else given_type
        fields[name] = annotation, Field(None, description=rule.about, max_length=rule.max_items)
    for alias, name in ALIASES.items():
        fields[alias] = fields[name][0], Field(None, description=f"Another spelling of {name}.")
    return fields


if TYPE_CHECKING:
    _OptionFields = Shape
else:
    _OptionFields = create_model("OptionFields", __base__=Shape, **_option_fields())


class _Options(_OptionFields):
    """The task fields that the inputs of a batch may share."""

    def options(self) -> dict[str, Any]:
        given = self.model_fields_set - {"input", "inputs"}
        options = {name: getattr(self, name) for name in given}
        for alias, name in ALIASES.items() if options else ():
            if len({options.get(name), options.get(alias)} - {None}) > 1:
                raise TaskRejected(
                    f"{name} and {alias} are one field, but differ; give one of them"
                )
        return options


class NewTask(_Options):
    """One input, and the fields of its task.

    A tenant's key sets `tenant`, and `traceparent` is the request's unless it is given.
    """

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "hello"}]})

    input: Any
    id: str | None = None
    """Sending the same id and input again runs the task once."""

    @classmethod
    def of_query(cls, query: Iterable[tuple[str, str]]) -> Self:
        """The fields that come beside a body which is itself the input. That is left None."""
        fields: dict[str, Any] = {"input": None}
        for name, value in query:
            if name in RULES and RULES[name].max_items:
                fields.setdefault(name, []).extend(_items_in(value))
                continue
            if name in fields:
                message = f"{shorten(name)} is given twice"
                raise ApiError(400, "invalid_request", message, shorten(name))
            fields[name] = value
        fields.pop("wait", None)
        return cls.read(fields, from_text=True)


class NewTasks(_Options):
    """Several inputs, and the fields that their tasks share."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": ["hello", "world"]}]})

    inputs: list[Any] = Field(min_length=1, max_length=MAX_INPUTS)


class TaskState(Shape):
    """A task's status, and its result once it has ended."""

    id: str | None
    """Null for an input of a batch that was refused."""
    status: Literal[
        "delayed",
        "waiting",
        "running",
        "unknown",
        "ok",
        "error",
        "rejected",
        "expired",
        "cancelled",
    ]
    """unknown: the task was admitted, but Redis could not tell of it or the answer was full."""
    ahead: int | None = None
    """In a GET of a waiting or delayed task: about how many tasks will start first."""
    wait_s: float | None = None
    """Likewise, the seconds until it starts. Null while that is unknown."""
    hold: str | None = None
    """Why a wait has ended early: the server behind the queue takes no requests for now."""
    output: Any = None
    error: str | None = None
    code: str | None = None
    error_type: str | None = None
    traceback: str | None = None
    """The handler's. Tenants are not shown it."""
    attempts: int | None = None
    model_version: str | None = None
    queued_ms: int | None = None
    run_ms: int | None = None
    batch_size: int | None = None
    instance: str | None = None
    queue: str | None = None
    """For a chain, the stage in which it ended."""
    usage: dict[str, int] | None = None
    cached: bool | None = None
    """Whether it got the result of an equal input, and did not run."""


class TaskStates(Shape):
    """The answer to a batch."""

    tasks: list[TaskState]
    """One for each input, in order."""


def _items_in(text: str) -> list[str]:
    """A query has a list as JSON, or gives its name once for each item."""
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError:
        return [text] if text else []
