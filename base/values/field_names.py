"""The names under which a field of a pydantic model, a dataclass or a TypedDict may arrive.

pydantic ignores a key that it does not expect, so the field would silently get its default.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

_Path = list[str | int]
_SEPARATORS = re.compile(r"[\s-]|(?<=.)_")
"""An underscore in front makes another name: a database's _id or _score is not the row's own."""


def with_every_name(node: Any) -> Any:
    """A core schema of fields, each of which is also read by its name and its serialization alias.

    A name that another field is read by stays that field's.
    """
    fields = _fields(node)
    taken = {path[0] for name, field in fields.items() for path in _paths(name, field)}
    sent_as = {name: field.get("serialization_alias") or name for name, field in fields.items()}

    def widened(name: str, field: Any) -> Any:
        names = [sent_as[name], *([] if name in sent_as.values() else [name])]
        more = [[one] for one in names if one not in taken]
        return field | {"validation_alias": _paths(name, field) + more} if more else field

    changed = {name: widened(name, field) for name, field in fields.items()}
    return node | {"fields": changed if isinstance(node["fields"], dict) else [*changed.values()]}


def key_check(node: Any, extra: str | None) -> Callable[[Any], Any] | None:
    """What to do first to the dict for a schema of fields. `extra` is its policy for unknown keys.

    Computed fields, which are sent but never read, are dropped. With no policy, a key is refused
    if it only spells an absent field in another way, as topK does top_k.
    """
    fields = _fields(node)
    keys = {name: [path[0] for path in _paths(name, field)] for name, field in fields.items()}
    known = {key for own in keys.values() for key in own}
    computed = {
        one.get(kind)
        for one in node.get("computed_fields", ())
        for kind in ("property_name", "alias")
    } - {None, *known}
    optional = {
        _loosely(key): keys[name]
        for name, field in fields.items()
        if extra is None
        and (field["schema"]["type"] == "default" or not field.get("required", True))
        for key in keys[name]
    }

    def check(value: Any) -> Any:
        if not isinstance(value, dict) or known.issuperset(value):
            return value
        for key in value.keys() - known - computed:
            if (meant := optional.get(_loosely(key))) and value.keys().isdisjoint(meant):
                raise ValueError(f"there is no field {key!r}; did you mean {meant[0]!r}?")
        return _without(value, computed)

    return check if computed or optional else None


def _fields(node: Any) -> dict[str, Any]:
    fields = node["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _paths(name: str, field: Any) -> list[_Path]:
    """The schema has one key, one path of keys, or a choice of such paths."""
    alias = field.get("validation_alias") or name
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def _loosely(key: object) -> str:
    return _SEPARATORS.sub("", str(key)).lower()


def _without(value: dict[Any, Any], keys: Collection[object]) -> dict[Any, Any]:
    return {key: item for key, item in value.items() if key not in keys} if keys else value
