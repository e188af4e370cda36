"""What the name of a queue, a worker, a reply stream or a key's tenant may be."""

import re

_NAME = re.compile(r"[^{}\s\x00-\x1f\x7f\ud800-\udfff]{1,200}")
KEY_TENANT = re.compile(r"[\w.:@+-]{1,64}")
"""The gateway puts such a name and a slash before a tenant's ids, so it may have no slash."""
KEY_TENANT_RULE = "1 to 64 letters, digits or _.:@+-"


def check_name(name: str, kind: str = "a name") -> str:
    """Names become part of Redis keys, where braces would change the Cluster slot."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{kind} must be 1 to 200 characters with no braces, spaces or control characters, "
            f"not {name!r}"
        )
    return name
