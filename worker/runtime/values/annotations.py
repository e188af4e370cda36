"""The annotation of a handler's input, however the handler is wrapped and the type is written."""

import functools
import inspect
import operator
import sys
import typing
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from types import MethodType, UnionType
from typing import Annotated, Any

from ....base.values.converters import Converter, converter_of, unalias

_LISTS = (list, abc.MutableSequence, abc.Sequence, abc.Collection, abc.Iterable, Annotated, Any)


def input_type(handler: Callable[..., Any]) -> Any:
    """The type of the first argument that a caller gives. It raises if a name is unknown."""
    function, name, owner = _find_parameter(handler)
    annotations = getattr(function, "__annotations__", {})
    if name not in annotations:
        return Any

    def only_the_input() -> None: ...

    # The other annotations may name what is imported only for type checkers.
    only_the_input.__annotations__ = {"input": annotations[name]}
    module, local = getattr(function, "__globals__", {}), _local_names(function, owner)
    return typing.get_type_hints(only_the_input, module, local, include_extras=True)["input"]


def item_type(batch: Any) -> Any:
    """The type of one input, given that of a list of them."""
    batch = unalias(batch)
    origin, arguments = typing.get_origin(batch), typing.get_args(batch)
    if origin is Annotated:
        return item_type(arguments[0])
    if origin in (typing.Union, UnionType):
        items = [item_type(one) for one in arguments if _takes_lists(unalias(one))]
        return Any if Any in items or not items else functools.reduce(operator.or_, items)
    return unalias(arguments[0]) if arguments and _takes_lists(batch) else Any


def _takes_lists(hint: Any) -> bool:
    kind = typing.get_origin(hint) or hint
    return kind in _LISTS or (kind is tuple and typing.get_args(hint)[1:] == (...,))


def _find_parameter(handler: Any) -> tuple[Any, str | None, type | None]:
    """Peel off what wraps a function. Returns it, the parameter's name, and its class."""
    filled, name, owner = 0, None, None
    while True:
        if isinstance(handler, functools.partial):
            filled, handler = filled + len(handler.args), handler.func
        elif inspect.ismethod(handler):
            bound = handler.__self__
            owner = bound if isinstance(bound, type) else type(bound)
            filled, handler = filled + 1, handler.__func__
        elif inspect.isfunction(handler):
            own = _positional_names(handler)[filled:]
            if not hasattr(handler, "__wrapped__"):
                return handler, name if name in own else next(iter(own), None), owner
            if own and own[0] in handler.__annotations__:
                # A decorator may supply arguments of its own, so the name counts before the place.
                name = name or own[0]
            handler = handler.__wrapped__
        elif hasattr(handler, "__wrapped__"):
            handler = handler.__wrapped__
        elif (call := _method_called(handler)) is not None:
            owner, handler = type(handler), call
        else:
            return handler, None, owner


def _positional_names(function: Any) -> list[str]:
    code = function.__code__
    names, rest = code.co_varnames, code.co_argcount + code.co_kwonlyargcount
    takes_more = bool(code.co_flags & inspect.CO_VARARGS)
    return [*names[: code.co_argcount], *names[rest : rest + takes_more]]


def _method_called(handler: Any) -> Any:
    """What calling an object runs. None if that is not written in Python."""
    torch = sys.modules.get("torch")
    if torch and isinstance(handler, torch.nn.Module) and hasattr(handler, "_orig_mod"):
        return handler._orig_mod  # torch.compile has wrapped it.
    if torch and type(handler).__call__ is torch.nn.Module.__call__:
        return handler.forward
    call = handler.__call__
    is_python = inspect.isfunction(call) or isinstance(call, MethodType | functools.partial)
    return call if is_python else None


def _local_names(function: Any, owner: type | None) -> dict[str, Any]:
    """What an annotation in quotes may name besides the module's globals."""
    names = {variable.__name__: variable for variable in getattr(function, "__type_params__", ())}
    for base in reversed(owner.__mro__ if owner else ()):
        # Only types, or a method named `list` would hide the built-in.
        names |= {name: value for name, value in vars(base).items() if _is_type(value)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            names[name] = cell.cell_contents
    return names


def _is_type(value: object) -> bool:
    return isinstance(value, type) or typing.get_origin(value) is not None


def converter_for(
    handler: Callable[..., Any], warn: Callable[[str], None], takes_list: bool = True
) -> Converter | None:
    """Turn a handler's annotation, such as list[Review], into a check of one input.

    Returns None if any input will do. Without `takes_list`, the handler takes one input at a time.
    """
    try:
        item = (item_type if takes_list else unalias)(input_type(handler))
    except Exception as error:
        return _unchecked(error, warn)
    try:
        return converter_of(item, "input")
    except NameError as error:
        return _unchecked(error, warn)


def _unchecked(error: Exception, warn: Callable[[str], None]) -> Converter | None:
    reason = str(error).partition("\n")[0]
    warn(f"inputs are not validated, since the handler's annotation cannot be read: {reason}")
    return None
