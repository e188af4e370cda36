"""Refuses the JSON schemas that llguidance would accept, and then not enforce as they are meant.

llguidance itself refuses the standard keywords that it lacks. As the standard says, it takes any
other keyword for a remark, which is right for `example` or `x-order`, but not for a typing mistake.
"""

from collections.abc import Iterator
from typing import Any

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_KEYWORDS = (
    *_MAPS,
    *_NESTED,
    *("type", "enum", "const", "$ref", "required", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties", "not", "if"),
)
_BY_LETTERS = {keyword.lower(): keyword for keyword in _KEYWORDS}
_REMARKS = ("$schema", "$id", "$comment", "title", "description", "default", "examples")
_MAX_EXACT = 2**53
"""llguidance holds numbers as 64-bit floats, which round whole numbers past this."""


def check_schema(schema: dict[str, Any]) -> None:
    others = [key for key in schema if key not in _REMARKS]
    if others and not any(key in _KEYWORDS for key in others):
        raise ValueError(
            f"json_schema has the key {others[0]!r:.50} but no type, so any JSON would match it; "
            'give a JSON Schema, as in {"type": "object", "properties": {...}}'
        )
    if "x-guidance" in schema:
        raise ValueError("json_schema has x-guidance, whose options cannot be set; leave it out")
    for part in _subschemas(schema):
        for key in part:
            meant = _BY_LETTERS.get(str(key).lower().replace("_", "").replace("-", ""), key)
            if meant != key and meant not in part:
                raise ValueError(f"json_schema has the unknown keyword {key!r:.50}; write {meant}")
        _check_required(part)
        if _has_huge_number([part.get("const"), part.get("enum")]):
            raise ValueError(
                f"json_schema has a whole number past {_MAX_EXACT} in a const or an enum, "
                "which would be rounded; write it as a string"
            )


def _check_required(schema: dict[str, Any]) -> None:
    """`required: true` does nothing. Pydantic writes it for some properties that it also lists."""
    properties, listed = schema.get("properties"), schema.get("required")
    for name, part in properties.items() if isinstance(properties, dict) else ():
        is_meant = isinstance(part, dict) and part.get("required") is True
        if is_meant and not (isinstance(listed, list) and name in listed):
            raise ValueError(
                f"json_schema has required: true in the property {name!r:.50}; "
                "list the property in its object's required"
            )


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """The schema, and each one within it."""
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _MAPS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key in _NESTED:
                yield from _subschemas(value)


def _has_huge_number(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _MAX_EXACT
