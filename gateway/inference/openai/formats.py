"""OpenAI's `response_format`, which becomes `generate`'s `json_schema`."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ...errors import ApiError, shorten

Schema = dict[str, Any]


def _refuse_others(fields: Any, place: str, *known: str) -> Any:
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if name not in known and value is not None:
            param = f"{place}.{shorten(name)}"
            raise ApiError(400, "unsupported_parameter", f"{param} is not supported", param)
    return fields


class NamedSchema(BaseModel):
    """A schema is always enforced, and its name, description and `strict` change nothing."""

    model_config = ConfigDict(strict=True)

    definition: Schema = Field(alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _has_no_other_field(cls, fields: Any) -> Any:
        known = "schema", "name", "description", "strict"
        return _refuse_others(fields, "response_format.json_schema", *known)


class ResponseFormat(BaseModel):
    """What the text of the answer must be."""

    model_config = ConfigDict(strict=True, use_attribute_docstrings=True)

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Schema | None = Field(default=None, alias="schema")
    """Where llama.cpp's clients put the schema, with the type json_object."""

    @model_validator(mode="before")
    @classmethod
    def _has_no_other_field(cls, fields: Any) -> Any:
        return _refuse_others(fields, "response_format", "type", "json_schema", "schema", "strict")

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type json_schema goes with "json_schema": {"schema": {...}}')
        if self.definition is not None and self.type != "json_object":
            raise ValueError('"schema" goes with the type json_object, or inside "json_schema"')
        return self

    def enforced(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.definition
        return (self.definition or {"type": "object"}) if self.type == "json_object" else None
