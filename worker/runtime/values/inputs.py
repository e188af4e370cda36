"""A handler's annotation, as in list[Review], turned into a check of one input."""

from collections.abc import Callable
from typing import Any

from ....base.values.converters import Converter, converter_of, unalias
from .annotations import input_type, item_type


def converter_for(
    handler: Callable[..., Any], warn: Callable[[str], None], takes_list: bool = True
) -> Converter | None:
    """None if any input will do. Without `takes_list`, the function takes one input at a time."""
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
