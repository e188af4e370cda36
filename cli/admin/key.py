"""jitney key: the tenants' keys for the gateway, which are made and revoked while it runs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Annotated, Literal

import typer

from ...base.errors import JitneyError
from ...base.names import KEY_TENANT, KEY_TENANT_RULE
from ...base.values.json_lines import json_line
from ...broker.admin.discovery import QueueFinder
from ...broker.gateway import api_keys
from ...broker.gateway.api_keys import ApiKey, StoredKeys
from ...client.core.session import Session
from ...client.drivers import block
from ...config import ConfigError
from ..arguments import RedisUrl, queue_name
from ..terminal import warn

app = typer.Typer(
    name="key", help="Create, list or revoke the gateway's keys.", no_args_is_help=True
)


@app.command()
def create(
    tenant: Annotated[str, typer.Argument(metavar="TENANT")],
    queues: Annotated[
        list[str] | None,
        typer.Option(
            "--queue",
            metavar="QUEUE",
            help="A queue that it may use; repeat for more. Default: all.",
        ),
    ] = None,
    max_priority: Annotated[
        Literal["high", "normal", "low"],
        typer.Option(help="A request for a higher priority gets this one."),
    ] = "normal",
    redis_url: RedisUrl = None,
) -> None:
    """Make a key that acts as a tenant. Prints its id and the key, which is shown this once."""
    if not KEY_TENANT.fullmatch(tenant):
        raise ConfigError(f"the name of a key's tenant must be {KEY_TENANT_RULE}")
    reached = tuple(dict.fromkeys(map(queue_name, queues))) if queues else None
    key, record = api_keys.new_key(tenant, reached, max_priority)
    with closing(Session(api_keys.NAMESPACE, redis_url)) as session:
        settings = session.settings
        with closing(QueueFinder(settings.redis_url, settings.redis_retry_s)) as finder:
            unknown = [queue for queue in reached or () if not finder.exists(queue)]
        block(session.admit([api_keys.store(record)]))
    for queue in unknown:
        warn(f"no queue named {queue!r} exists yet; `jitney status` lists them")
    typer.echo(json_line({"id": record.id, "key": key}), nl=False)


@app.command("list")
def list_keys(redis_url: RedisUrl = None) -> None:
    """Print each key's id, tenant and limits as JSON Lines, oldest first."""
    with _stored(redis_url) as (_, records):
        for one in sorted(records.values(), key=lambda one: (one.created_at, one.id)):
            shown = {"id": one.id, "tenant": one.tenant, "queues": one.queues}
            created_at = datetime.fromtimestamp(one.created_at, UTC)
            more = {"max_priority": one.max_priority, "created_at": created_at}
            typer.echo(json_line({**shown, **more}), nl=False)


@app.command()
def revoke(
    key_id: Annotated[str, typer.Argument(metavar="ID")], redis_url: RedisUrl = None
) -> None:
    """Revoke a key. Within 2 seconds, every gateway refuses it."""
    with _stored(redis_url) as (session, records):
        if key_id not in records:  # The text is not quoted, since it may be the key itself.
            raise JitneyError("no key has that id; `jitney key list` shows the ids")
        block(session.admit([api_keys.revoke(records[key_id])]))
        typer.echo(f"Revoked the key {key_id} of the tenant {records[key_id].tenant!r}.")


@contextmanager
def _stored(redis_url: str | None) -> Iterator[tuple[Session, dict[str, ApiKey]]]:
    with closing(Session(api_keys.NAMESPACE, redis_url)) as session:
        settings = session.settings
        with closing(StoredKeys(settings.redis_url, settings.redis_retry_s)) as stored:
            stored.update()
        yield session, stored.by_id
