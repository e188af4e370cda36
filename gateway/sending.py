"""Submits a request's inputs. Every route that makes tasks comes through here."""

import secrets
from collections.abc import Mapping, Sequence

from ..base.errors import TaskRejected
from ..broker.entries import new_names
from ..client import AsyncQueue, AsyncTask
from ..client.core.encoding import encode_id, options_or_refusal


async def submit(
    queue: AsyncQueue, value: object, options: Mapping[str, object], id_prefix: str | None
) -> AsyncTask:
    """`id_prefix` is None if no caller will see the id. Otherwise it tells nothing of other ids."""
    if isinstance(value, TaskRejected):
        raise value
    fresh_id = b"" if id_prefix is None else encode_id(id_prefix + secrets.token_hex(12))
    return AsyncTask(queue.session, await queue.session.submit(value, options, fresh_id))


async def submit_all(
    queue: AsyncQueue,
    values: Sequence[object],
    options: Mapping[str, object],
    id_prefix: str | None,
) -> list[AsyncTask | TaskRejected]:
    """A task or a refusal for each value. A value that is a refusal already stands as it is.

    If Redis fails midway, the tasks that it may have taken are returned, and the rest refused.
    """
    if len(values) == 1:  # It can share its entry with those of other requests.
        try:
            return [await submit(queue, values[0], options, id_prefix)]
        except TaskRejected as refusal:
            return [refusal]
    sendable = [value for value in values if not isinstance(value, TaskRejected)]
    names = None if id_prefix is None else new_names(id_prefix)
    outcomes = await queue.session.submit_all(
        sendable, options_or_refusal(options), names, keep_part=True, shows_ids=names is not None
    )
    sent = (t if isinstance(t, TaskRejected) else AsyncTask(queue.session, t) for t in outcomes)
    return [value if isinstance(value, TaskRejected) else next(sent) for value in values]
