"""What every body has in common."""

from typing import Any, Self

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ..errors import shorten


class Shape(BaseModel):
    """A JSON object with fixed fields. Only its first unknown field is reported as an error."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    @classmethod
    def read(cls, fields: object, from_text: bool = False) -> Self:
        """Check fields as FastAPI does a body. With `from_text`, "1" passes for a number."""
        try:
            return cls.model_validate(fields, strict=False if from_text else None)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise RequestValidationError([{**first, "loc": ("body", *first["loc"])}]) from None

    @classmethod
    def _is_ignored(cls, name: str, value: object) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _keep_what_counts(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = cls.__pydantic_fields__
        given = [name for name, value in fields.items() if not cls._is_ignored(name, value)]
        if len(given) == len(fields) and fields.keys() <= known.keys():
            return fields
        unknown = {shorten(name): None for name in [n for n in given if n not in known][:1]}
        return {name: fields[name] for name in given if name in known} | unknown
