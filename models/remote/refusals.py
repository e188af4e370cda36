"""What a server's answer says about who is at fault. `scheduler/remote/` acts on that."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from ...base.records import LONG_WAIT_S, Failure, Refusal, RefusalKind

_KINDS: dict[int, RefusalKind] = {
    **dict.fromkeys((401, 402, 403, 407), "denied"),
    **dict.fromkeys((408, 409), "failed"),
    429: "limited",
    **dict.fromkeys((502, 503, 529), "unavailable"),
}
_MAX_RETRY_AFTER_S = 24 * 3600.0


def refused(
    kind: RefusalKind, reason: str, said: str = "", retry_after_s: float | None = None
) -> Failure:
    """A failure after which the request may be sent again. `said` is the server's own text."""
    if kind == "failed" and (retry_after_s or 0) > LONG_WAIT_S:
        kind = "unavailable"
    code = "unavailable" if kind == "unavailable" else "retries_exhausted"
    message, refusal = f"{reason}: {said}" if said else reason, Refusal(kind, reason)
    return Failure("error", code, message, retry=True, delay_s=retry_after_s, refusal=refusal)


def kind_of(status: int) -> RefusalKind | None:
    """What a status other than 2xx usually means. None if the request itself is at fault."""
    return _KINDS.get(status, "failed" if status >= 500 else None)


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """From OpenAI's header in milliseconds, or else from HTTP's, which holds seconds or a date."""
    for name, unit_s in (("retry-after-ms", 0.001), ("Retry-After", 1.0)):
        with suppress(ValueError, OverflowError):
            date = parsedate_tz(text := headers.get(name, ""))
            seconds = mktime_tz(date) - time.time() if date else float(text) * unit_s
            if not math.isnan(seconds):
                return min(max(0.0, seconds), _MAX_RETRY_AFTER_S)
    return None
