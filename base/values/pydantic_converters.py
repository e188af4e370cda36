"""Checks a value with pydantic, which is taught how msgpack and JSON carry each type.

A user's models are not ours to change, so the teaching is done on a copy of their core schema.
"""

import base64
import functools
import operator
import sys
import typing
from collections.abc import Callable
from types import GenericAlias, UnionType
from typing import Any

import pydantic
import typing_extensions
from pydantic_core import SchemaValidator, core_schema

from .field_names import key_check, with_every_name

_Converter = Callable[[Any], Any]
_ConverterOf = Callable[[Any], _Converter | None]

_PARTS = ("items", "keys", "values", "extras", "lax", "python", "arguments")
_INNER = {"schema", "definitions", "fields", "choices", "steps", *(f"{p}_schema" for p in _PARTS)}
"""The keys under which a core schema holds others."""
_FIELDS = {"model-fields", "dataclass-args", "typed-dict"}
_SENT_AS_OTHERS = {
    *("tuple", "set", "frozenset", "deque", "dataclass", "enum", "lax-or-strict", "bytes"),
    *("uuid", "decimal", "complex", "fraction", "date", "time", "datetime", "timedelta"),
}
"""These kinds arrive as lists, dicts or text, which even a strict model has to accept."""
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", "\r\n")


def pydantic_converter(item: Any, converter_of: _ConverterOf, noun: str) -> _Converter:
    """`converter_of` makes the classes that pydantic cannot. An unknown name is a NameError."""
    try:
        config = pydantic.ConfigDict(arbitrary_types_allowed=True, title=noun)
        wrapped: Any = GenericAlias(tuple, _portable(item))  # A model's own config cannot be set.
        adapter = pydantic.TypeAdapter(wrapped, config=config)
        adapter.rebuild(raise_errors=True)
    except pydantic.PydanticUserError as error:
        whose = "the handler's annotation" if noun == "input" else f"the type of the {noun}"
        raise TypeError(f"{whose} cannot be checked: {error.message}") from error
    validator = adapter.validator
    if (schema := _adapt(adapter.core_schema, converter_of, True, {})) != adapter.core_schema:
        # Otherwise each model would go back to the validator that its class has.
        validator = SchemaValidator(schema, _use_prebuilt=False)

    def convert(value: Any) -> Any:
        try:
            return validator.validate_python((value,), by_alias=True)[0]
        except pydantic.ValidationError as error:
            faults = [
                f"{'.'.join(map(str, (noun, *fault['loc'][1:])))}: {fault['msg']}"
                for fault in error.errors()[:10]
            ]
            raise ValueError("; ".join(faults)) from None

    return convert


def _adapt(node: Any, converter_of: _ConverterOf, decodes: bool, config: Any) -> Any:
    """A copy of a schema, or of a list or table of them.

    `decodes` is whether text is base64, and `config` that of the model which the schema is in.
    """
    if isinstance(node, list | tuple):
        return type(node)(_adapt(one, converter_of, decodes, config) for one in node)
    if not isinstance(node, dict):
        return node
    if not isinstance(kind := node.get("type"), str):
        return {name: _adapt(one, converter_of, decodes, config) for name, one in node.items()}
    if kind == "bytes" and decodes:
        return _after(_from_base64, node)
    if kind == "is-instance" and (convert := converter_of(cls := node["cls"])):
        return _after(lambda value: value if isinstance(value, cls) else convert(value), node)
    if "config" in node:
        config = node["config"]
        decodes = "val_json_bytes" not in config
    decodes = decodes and not _has_use_for_text(node)
    inner = {key: _adapt(node[key], converter_of, decodes, config) for key in _INNER & node.keys()}
    node = node | inner
    if kind in _SENT_AS_OTHERS and node.get("strict", config.get("strict")):
        return node | {"strict": False}
    if kind == "dict" and node.get("keys_schema", {}).get("type") in ("int", "float"):
        return node | {"keys_schema": node["keys_schema"] | {"strict": False}}  # JSON's are text.
    if kind in _FIELDS:
        node = with_every_name(node)
        check = key_check(node, config.get("extra_fields_behavior"))
        return _after(check, node) if check else node
    return node


def _has_use_for_text(node: Any) -> bool:
    """As `bytes | str` has, and pydantic's Base64Bytes, which decodes it itself."""
    if node["type"] == "union":
        return any(isinstance(one, dict) and one["type"] == "str" for one in node["choices"])
    function = node["function"]["function"] if node["type"] == "function-after" else None
    return isinstance(getattr(function, "__self__", None), pydantic.EncodedBytes)


def _after(convert: _Converter, node: Any) -> Any:
    """The schema, applied to what `convert` returns. Others go on referring to it by its name."""
    inner = {key: value for key, value in node.items() if key != "ref"}
    return core_schema.no_info_before_validator_function(convert, inner, ref=node.get("ref"))


def _from_base64(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return base64.b64decode(value.translate(_TO_STANDARD_BASE64), validate=True)
    except ValueError as error:
        raise ValueError(
            f"text in place of bytes must be base64 ({error}); "
            "send bytes or plain base64, or annotate it as bytes | str to take any text"
        ) from None


def _portable(hint: Any) -> Any:
    """Before Python 3.12, pydantic takes only typing_extensions' TypedDict."""
    if sys.version_info >= (3, 12):
        return hint
    if typing.is_typeddict(hint):
        fields = {
            name: _portable(one if name in hint.__required_keys__ else typing.NotRequired[one])
            for name, one in typing.get_type_hints(hint, include_extras=True).items()
        }
        return typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[operator]
    arguments = getattr(hint, "__args__", ())
    if (portable := tuple(map(_portable, arguments))) == arguments:
        return hint
    if isinstance(hint, UnionType):
        return functools.reduce(operator.or_, portable)
    if isinstance(hint, GenericAlias):
        return GenericAlias(typing.get_origin(hint), portable)
    return hint.copy_with(portable)
