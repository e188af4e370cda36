"""jitney gateway."""

from importlib import import_module
from typing import Annotated

import structlog
import typer

from ...base.logs import start_logs
from ...config import GatewaySettings, Settings, load
from ...config.sources import unknown_variables
from ..arguments import RedisUrl
from ..imports import needs_extra, without_opentelemetry

app = typer.Typer()


@app.command()
def gateway(
    host: Annotated[str, typer.Option(help="Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    redis_url: RedisUrl = None,
    api_key: Annotated[
        str | None, typer.Option(help="The bearer token. JITNEY_API_KEY keeps it out of `ps`.")
    ] = None,
    tenant_keys: Annotated[
        list[str] | None,
        typer.Option(metavar="TENANT=KEY,...", help="Tokens that each act as one tenant."),
    ] = None,
    max_body_bytes: Annotated[int | None, typer.Option(help="Default: 32 MiB.")] = None,
    max_connections: Annotated[int | None, typer.Option(help="Default: 10,000.")] = None,
    max_tenant_file_bytes: Annotated[int | None, typer.Option(help="Default: 2 GiB.")] = None,
    job_ttl_s: Annotated[
        float | None, typer.Option(help="How long uploaded files are kept. Default: 7 days.")
    ] = None,
    secrets_dir: Annotated[
        str | None, typer.Option(help="A folder of files such as jitney_api_key.")
    ] = None,
) -> None:
    """Serve the queues over HTTP, to any program and to OpenAI's clients."""
    with without_opentelemetry():  # FastAPI needs it, so redis-py is imported before FastAPI is.
        import_module("...client.asynchronous", __package__)
    with needs_extra("gateway", "jitney gateway"):
        from ...gateway.server import run_gateway

    settings = load(
        GatewaySettings,
        redis_url=redis_url,
        api_key=api_key,
        tenant_keys=",".join(tenant_keys) if tenant_keys else None,
        max_body_bytes=max_body_bytes,
        max_connections=max_connections,
        max_tenant_file_bytes=max_tenant_file_bytes,
        job_ttl_s=job_ttl_s,
        secrets_dir=secrets_dir,
    )
    logs = load(Settings, secrets_dir=secrets_dir)
    start_logs(logs.log_level, logs.log_format)
    for variable in unknown_variables(settings.secrets_dir):
        structlog.get_logger().warning("unknown_variable", variable=variable)
    run_gateway(settings, host, port)
