"""What the name of a queue, a worker or a reply stream may be."""

import re

_NAME = re.compile(r"[^{}\s\x00-\x1f\x7f\ud800-\udfff]{1,200}")


def check_name(name: str, kind: str = "a name") -> str:
    """Names become part of Redis keys, where braces would change the Cluster slot."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{kind} must be 1 to 200 characters with no braces, spaces or control characters, "
            f"not {name!r}"
        )
    return name
