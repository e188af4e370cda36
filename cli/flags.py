"""Flags that are made from the settings or the task options, which check their values."""

import inspect
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Annotated, Any, TypeVar, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

Command = TypeVar("Command", bound=Callable[..., None])


def with_flags(*groups: type[BaseModel]) -> Callable[[Command], Command]:
    """Give a command a flag for each setting."""
    return adding(flags_of(*groups))


def flags_of(*groups: type[BaseModel], shown: Container[str] | None = None) -> dict[str, Any]:
    """A flag for each setting. The help lists all of them, or only those that are `shown`."""
    fields = [one for group in groups for one in group.model_fields.items() if one[0] != "handler"]
    return {
        name: _flag(name, field, hidden=shown is not None and name not in shown)
        for name, field in fields
    }


def adding(flags: Mapping[str, Any]) -> Callable[[Command], Command]:
    """Give a command these annotated flags, in its `**flags`. One that is not given is None."""

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
            for name, flag in flags.items()
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given. One that is repeated has all its entries, as if in one flag."""
    return {
        # Each --option is one entry, whose value may have commas.
        name: ",".join(value) if isinstance(value, list) and name != "options" else value
        for name, value in flags.items()
        if value is not None
    }


def as_arguments(flags: Mapping[str, Any]) -> list[str]:
    """The flags that were given, as they were typed, to pass them on to another command."""
    arguments = []
    for name, value in flags.items():
        flag = "option" if name == "options" else name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            arguments += [f"--{flag}={one}" for one in (value if type(value) is list else [value])]
    return arguments


def _flag(name: str, field: FieldInfo, hidden: bool) -> Any:
    flag = "--" + name.replace("_", "-")
    about = " ".join((field.description or "").partition("\n\n")[0].split())
    option = partial(typer.Option, hidden=hidden)
    if field.annotation is bool:
        return Annotated[bool | None, option(f"{flag}/--no-{flag[2:]}", help=about)]
    if name == "options":
        return Annotated[list[str] | None, option("--option", metavar="KEY=VALUE", help=about)]
    if get_origin(field.annotation) is dict:
        return Annotated[list[str] | None, option(flag, metavar="KEY=VALUE,...", help=about)]
    plain = not field.default_factory and field.default not in (None, ())
    about += f" Default: {field.default}." if plain else ""
    return Annotated[str | None, option(flag, metavar="VALUE", help=about)]
