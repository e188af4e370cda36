"""jitney gateway."""

from importlib import import_module
from typing import Annotated, Any

import structlog
import typer

from ...base.logs import start_logs
from ...config import GatewaySettings, Settings, load
from ...config.sources import unknown_variables
from ..flags import adding, flags_of, given
from ..imports import needs_extra, without_opentelemetry

app = typer.Typer()


_SETTINGS = (
    *("redis_url", "api_key", "tenant_keys", "max_body_bytes", "max_connections"),
    *("max_tenant_file_bytes", "job_ttl_s", "secrets_dir"),
)


@app.command()
@adding({name: flag for name, flag in flags_of(GatewaySettings).items() if name in _SETTINGS})
def gateway(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")
    ] = 8000,
    **flags: Any,
) -> None:
    """Serve the queues over HTTP, to any program and to OpenAI's clients."""
    with without_opentelemetry():  # FastAPI needs it, so redis-py is imported before FastAPI is.
        import_module("...client.asynchronous", __package__)
    with needs_extra("gateway", "jitney gateway"):
        from ...gateway.server import run_gateway

    settings = load(GatewaySettings, **given(flags))
    logs = load(Settings, secrets_dir=flags["secrets_dir"])
    start_logs(logs.log_level, logs.log_format)
    for variable in unknown_variables(settings.secrets_dir):
        structlog.get_logger().warning("unknown_variable", variable=variable)
    run_gateway(settings, host, port)
