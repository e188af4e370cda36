"""A type, such as Review or NDArray[float32], turned into a function that makes one of a value."""

import sys
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

Converter = Callable[[Any], Any]


def converter_of(hint: Any, noun: str) -> Converter | None:
    """None if any value will do. Its errors call the value `noun`.

    A name in the type that is not known raises NameError.
    """
    if (hint := unalias(hint)) in (Any, object):
        return None
    if convert := _own_converter(hint):
        return convert
    from .pydantic_converters import pydantic_converter  # Most programs need not wait for it.

    return pydantic_converter(hint, _own_converter, noun)


def unalias(hint: Any) -> Any:
    """What an alias, a NewType or a type variable stands for."""
    alias = typing.get_origin(hint) or hint
    if type(alias).__name__ == "TypeAliasType":  # It is typing's, or typing_extensions'.
        given = dict(zip(alias.__type_params__, typing.get_args(hint), strict=False))
        value = alias.__value__
        if given and (variables := getattr(value, "__parameters__", ())):
            value = value[tuple(given[variable] for variable in variables)]
        return unalias(value)
    if isinstance(hint, typing.NewType):
        return unalias(hint.__supertype__)
    if isinstance(hint, typing.TypeVar) and typing.get_origin(hint.__bound__):
        return unalias(hint.__bound__)
    return hint


def _own_converter(hint: Any) -> Converter | None:
    """For the types that pydantic cannot make: arrays, tensors and msgspec's structs."""
    kind = typing.get_origin(hint) or hint
    torch = sys.modules.get("torch")
    if getattr(kind, "__name__", "") in ("ndarray", "NDArray"):
        dtype = _annotated_dtype(hint)
        return partial(_as_array_of, dtype) if dtype else _as_array
    if torch and kind is torch.Tensor:
        return lambda value: torch.from_numpy(_as_array(value))
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        msgspec.inspect.type_info(hint)  # An unknown name is met now, and not by every task.
        return partial(msgspec.convert, type=hint, dec_hook=_inside_struct)
    return None


def _inside_struct(hint: Any, value: Any) -> Any:
    convert = _own_converter(hint)
    return convert(value) if convert else value


def _as_array(value: Any) -> Any:
    import numpy

    array = numpy.asarray(value)
    if array.dtype.kind not in "biufc":
        raise ValueError(f"expected an array of numbers, not {type(value).__name__}")
    return array


def _annotated_dtype(hint: Any) -> Any:
    """The float32 of NDArray[float32]. None unless the annotation names one type of number."""
    import numpy

    dtype = (typing.get_args(unalias(hint)) or [None])[-1]
    scalar = (typing.get_args(dtype) or [None])[0]
    is_one_type = scalar in numpy.sctypeDict.values() and numpy.dtype(scalar).kind in "biufc"
    return scalar if is_one_type else None


def _as_array_of(dtype: Any, value: Any) -> Any:
    """A float may be rounded to a narrower float. Any other change of a value is refused."""
    import numpy

    array = _as_array(value)
    if array.dtype == dtype:
        return array
    kind = numpy.dtype(dtype).kind
    if array.dtype.kind != "c" or kind == "c":
        with numpy.errstate(all="ignore"):
            cast = array.astype(dtype)
        kept = numpy.isfinite(cast) == numpy.isfinite(array) if kind in "fc" else cast == array
        if kept.all():
            return cast
    raise ValueError(f"expected an array of {numpy.dtype(dtype)}, which cannot hold these numbers")
