"""A pydantic model as plain values, from which its class can make an equal model again.

Neither of pydantic's own dumps will do. The one for JSON masks secrets, and cannot hold arrays,
NaN or most bytes. The one for Python leaves objects such as URLs and paths, which this completes.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any
from uuid import UUID

import msgspec
import pydantic
from pydantic_core import SchemaSerializer, core_schema, to_json

from . import tabular

_OnSecret = Callable[[Any], object]

_SCALARS = {str, int, float, bool, bytes, type(None)}
_ENCODABLE = (*_SCALARS, bytearray, date, time, timedelta, Decimal, Enum, UUID, msgspec.Struct)
_KEYS = {*_SCALARS, tuple}
_SECRETS = (pydantic.Secret, pydantic.SecretStr, pydantic.SecretBytes)
_NOT_SCHEMAS = {"metadata", "default", "config", "serialization"}
_FOREIGN_KINDS = {"is-instance", "function-plain", "json-or-python", "any"}
"""The kinds of schema by which a model may hold a class that pydantic does not know."""
_ALSO_IN_PYTHON = {"json": "always", "json-unless-none": "unless-none"}
_plain_serializer = core_schema.plain_serializer_function_ser_schema


def dump(model: Any, on_secret: _OnSecret) -> Any:
    """The fields of a pydantic model or dataclass, under their aliases.

    `on_secret` gets the value of each secret, and returns what stands in its place.
    """
    kind: Any = type(model)
    is_model = isinstance(model, pydantic.BaseModel)
    config = kind.model_config if is_model else kind.__pydantic_config__
    by_alias = config.get("serialize_by_alias", True)
    if is_model and kind.model_dump is not pydantic.BaseModel.model_dump:
        return _encodable(_own_dump(model, by_alias), on_secret)
    return _encodable(_serializer(kind).to_python(model, by_alias=by_alias), on_secret)


def _own_dump(model: pydantic.BaseModel, by_alias: bool) -> Any:
    try:
        return model.model_dump(by_alias=by_alias)
    except TypeError:  # The model's own method takes no arguments, or passes by_alias itself.
        return model.model_dump()


def _encodable(value: Any, on_secret: _OnSecret) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {
            key if type(key) in _KEYS else _encodable(key, on_secret): _encodable(item, on_secret)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset | deque | Iterator):
        items = list(value)
        is_flat = _SCALARS.issuperset(map(type, items))
        return items if is_flat else [_encodable(item, on_secret) for item in items]
    if isinstance(value, _SECRETS):
        return on_secret(_encodable(value.get_secret_value(), _as_it_is))
    if isinstance(value, _ENCODABLE) or hasattr(value, "__array__"):
        return value
    if dataclasses.is_dataclass(value):
        return value
    if (plain := tabular.plain(value)) is not value:
        return plain
    return _json_form(type(value))(value)  # type: ignore[arg-type]


def _as_it_is(value: Any) -> Any:
    return value


@lru_cache(maxsize=256)
def _json_form(kind: type) -> Callable[[Any], Any]:
    """What pydantic writes in JSON for a class of which msgspec knows nothing."""
    known = next((base for base in kind.__mro__ if base.__name__ == "PurePath"), kind)
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(known)
    except pydantic.PydanticUserError:
        raise TypeError(
            f"a model's value of type {kind.__name__} cannot be sent; give its field a serializer"
        ) from None
    return lambda value: adapter.dump_python(value, mode="json")


@lru_cache(maxsize=256)
def _serializer(kind: Any) -> SchemaSerializer:
    schema = _adapt(kind.__pydantic_core_schema__)
    if schema == kind.__pydantic_core_schema__:
        own: SchemaSerializer = kind.__pydantic_serializer__
        return own
    return SchemaSerializer(schema, _use_prebuilt=False)


def _adapt(node: Any) -> Any:
    """A copy of a core schema, or of a list or table of them, with the serializers replaced."""
    if type(node) in (list, tuple):
        return type(node)(map(_adapt, node))
    if not isinstance(node, dict):
        return node
    if not isinstance(node.get("type"), str):
        return {name: _adapt(one) for name, one in node.items()}
    node = {key: one if key in _NOT_SCHEMAS else _adapt(one) for key, one in node.items()}
    replaced = _replacement(node, node.get("serialization", {}))
    return node | {"serialization": replaced} if replaced else node


def _replacement(node: Any, own: Any) -> Any:
    """A serializer for a schema whose own would not make the round trip, or else None."""
    kind, function = node["type"], own.get("function")
    if isinstance(getattr(function, "__self__", None), pydantic.EncodedBytes):
        # Base64Bytes encodes to bytes, which JSON would encode a second time.
        return _plain_serializer(lambda value: function(value).decode())
    if kind == "json" and not own:
        return _plain_serializer(lambda value: to_json(value).decode())
    if kind in ("set", "frozenset") and not own:  # Models become dicts, which no set can hold.
        items = core_schema.list_schema(node.get("items_schema"))
        return _plain_serializer(list, return_schema=items)
    when = own.get("when_used", "json-unless-none" if own.get("type") == "to-string" else "")
    if kind in _FOREIGN_KINDS and when in _ALSO_IN_PYTHON:
        return own | {"when_used": _ALSO_IN_PYTHON[when]}
    return None
