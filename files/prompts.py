"""--template and --schema: a row's cells become a prompt, and the answer becomes a value."""

import io
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

from ..base.values import codec
from ..base.values.answers import BadAnswer, json_value
from ..base.values.json_lines import to_json
from .places import explaining
from .rows import BadFile, BadRow

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}\"\n]*\}|[{}])")
_MAX_EXAMPLE_DEPTH = 8
_EXAMPLES = {"string": "", "number": 0.5, "integer": 0, "boolean": False}


class Template:
    """A text in which {COLUMN} stands for a row's cell. What a cell holds is never interpreted.

    `str.format` would take a dot or a colon in a column's name for syntax of its own.
    """

    def __init__(self, text: str) -> None:
        """`text` may be @FILE. Raises BadFile."""
        if text.startswith("@"):
            text = _read(text[1:]).removesuffix("\n")
        self._parts = _BRACES.split(text)
        self._slots: list[tuple[int, str]] = []
        for at in range(1, len(self._parts), 2):
            part = self._parts[at]
            if part in ("{{", "}}"):
                self._parts[at] = part[0]
            elif name := part[1:-1].strip():
                self._slots.append((at, name))
            else:
                near = "".join(self._parts[at:])[:30]
                raise BadFile(
                    f"the template has a brace that encloses no column's name, at {near!r}; "
                    "write {{ and }} for braces"
                )
        self.columns = list(dict.fromkeys(name for _, name in self._slots))
        if not self.columns:
            raise BadFile("the template names no column, as in {text}, so every row would be alike")

    def fill(self, cells: dict[str, object]) -> str | BadRow:
        texts = {}
        for name in self.columns:
            cell = cells[name]
            if isinstance(cell, bytes):
                return BadRow(f"its cell in {name!r} holds bytes, which a template cannot")
            try:
                texts[name] = _as_text(cell)
            except codec.CodecError as error:
                return BadRow(f"its cell in {name!r} cannot be made text: {error}")
        if not any(map(str.strip, texts.values())):
            return BadRow(f"its cell in the column {self.columns[0]!r} is empty")
        parts = self._parts.copy()
        for at, name in self._slots:
            parts[at] = texts[name]
        return "".join(parts)


class Schema:
    """Asks `generate` or `proxy` for JSON under a schema, and reads the answer."""

    def __init__(self, schema: dict[str, Any], max_tokens: int | None = None) -> None:
        import jsonschema  # It is slow to import.
        from referencing import Registry

        self.schema = schema
        self._options = {"require_json": True} | ({"max_tokens": max_tokens} if max_tokens else {})
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        if fault := jsonschema.exceptions.best_match(kind(kind.META_SCHEMA).iter_errors(schema)):
            raise BadFile(f"the schema is not valid at {fault.json_path}: {fault.message:.400}")
        self._validator = kind(schema, registry=Registry())  # So a $ref fetches nothing.

    @classmethod
    def from_file(cls, path: str, max_tokens: int | None = None) -> Self:
        try:
            schema = json.loads(_read(path))
        except (ValueError, RecursionError) as error:
            raise BadFile(f"the schema {path} is not JSON: {error}") from None
        if not isinstance(schema, dict):
            raise BadFile(f"the schema {path} must be a JSON object")
        return cls(schema, max_tokens)

    def ask(self, text: object) -> object:
        """The task's input for a row's text."""
        if not isinstance(text, str):
            return BadRow(f"--schema needs a text, not {type(text).__name__}; give --template")
        messages = [{"role": "user", "content": text}]
        return {"messages": messages, "json_schema": self.schema, **self._options}

    def read_answer(self, output: object) -> object:
        """The value in a task's output, or a BadAnswer. A server may have ignored the schema."""
        if not isinstance(output, dict) or not isinstance(text := output.get("text"), str):
            return BadAnswer("the output has no text; --schema is for generate and proxy")
        value = json_value(text, output.get("finish_reason"))
        return value if isinstance(value, BadAnswer) else self._misfit(value) or value

    def example(self) -> object:
        """A value with each field to which the schema gives one type, for Parquet's columns."""
        return self._example(self.schema, _MAX_EXAMPLE_DEPTH)

    def _misfit(self, value: Any) -> BadAnswer | None:
        from referencing.exceptions import Unresolvable

        try:
            fault = next(self._validator.iter_errors(value), None)
        except (re.error, Unresolvable, RecursionError) as error:
            return BadAnswer(f"the answer cannot be checked against the schema: {error}")
        if not fault:
            return None
        return BadAnswer(f"the answer breaks the schema at {fault.json_path}: {fault.message:.400}")

    def _example(self, schema: Any, depth: int) -> object:
        if not isinstance(schema, dict) or not depth:
            return None
        if found := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref"))):
            return self._example(self.schema.get(found[1], {}).get(found[2]), depth - 1)
        if len(either := [one for one in schema.get("anyOf", ()) if one != {"type": "null"}]) == 1:
            return self._example(either[0], depth)
        kinds = schema.get("type", [])
        match [kinds] if isinstance(kinds, str) else [kind for kind in kinds if kind != "null"]:
            case ["object"]:
                fields = schema.get("properties", {}).items()
                return {name: self._example(one, depth - 1) for name, one in fields} or None
            case ["array"]:
                return [self._example(schema.get("items"), depth - 1)]
            case [kind]:
                return _EXAMPLES.get(kind)
        return next(iter(schema.get("enum", ())), None)


def _as_text(cell: object) -> str:
    """A list or an object is JSON, and a missing value is nothing, as in a CSV file."""
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, list | dict | bool):
        return to_json(cell).decode()
    return f"{cell:f}" if isinstance(cell, Decimal) else str(cell)


def _read(path: str) -> str:
    with explaining(f"cannot read {path}"):
        data = Path(path).read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
