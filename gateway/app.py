"""Builds the gateway's ASGI app from its routes and middleware."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, closing
from typing import TYPE_CHECKING

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from ..base.version import VERSION
from ..config import GatewaySettings
from . import errors, tasks
from .access.metrics import Metrics
from .access.recorder import Recorder
from .auth.callers import CurrentCaller
from .auth.guard import DOCS_FILES, Guard
from .auth.keyring import Keyring
from .batches import file_routes
from .batches import routes as batch_routes
from .batches.stored_files import StoredFiles
from .http.routing import Router
from .http.uploads import Allowance
from .inference import messages, rerank, transcriptions
from .inference import routes as openai_routes
from .queues import Queues

if TYPE_CHECKING:
    from ..base.tracing.provider import Provider

_THREADS = 64
"""These parse large bodies, read files, and ask Redis about queues and keys. No task needs one."""


def create_app(settings: GatewaySettings, tracing: "Provider | None" = None) -> Recorder:
    """The app. A request passes through these layers in order:

    1. `Recorder` logs it, counts it and traces it.
    2. `Guard` checks its key and its size.
    3. `Router` serves it if it is a POST with a body, and leaves any other request to FastAPI.
    """
    queues, files, keyring = Queues(settings), StoredFiles(settings), Keyring(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        executor = ThreadPoolExecutor(_THREADS, "jitney-redis")
        asyncio.get_running_loop().set_default_executor(executor)
        with closing(files), closing(keyring):
            async with aclosing(queues):
                yield

    app = FastAPIOffline(
        title="jitney",
        summary="Submit tasks to queues, directly or as to OpenAI.",
        version=VERSION,
        lifespan=lifespan,
        redoc_url=None,
        static_url=DOCS_FILES,
        # By default, the page sends our OpenAPI description to an outside validator.
        swagger_ui_parameters={"validatorUrl": None},
        # access/ makes a request's span. FastAPI's own records would quote bodies.
        telemetry=dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False),
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.queues = queues
    app.state.files, app.state.max_body_bytes = files, settings.max_body_bytes
    app.state.metrics = metrics = Metrics()
    app.state.allowance = Allowance(settings.max_body_bytes)
    # `draining` ends the waits that a caller can repeat at another gateway. `drained` ends all.
    app.state.draining, app.state.drained = asyncio.Event(), asyncio.Event()
    for kind in (*errors.FORESEEN, Exception):
        app.add_exception_handler(kind, errors.answer)
    # The guard checks the key. This only tells the OpenAPI page to ask for one.
    described = [Depends(HTTPBearer(auto_error=False))]
    openai = openai_routes.router, transcriptions.router, file_routes.router, batch_routes.router
    routers = tasks.router, *openai, rerank.router, messages.router
    for router in routers:
        app.include_router(router, dependencies=described, responses=errors.RESPONSES)

    @app.get("/healthz", tags=["health"])
    async def health() -> dict[str, str]:
        """Answers while the gateway runs, whatever the state of Redis. It needs no key."""
        return {"status": "ok"}

    @app.get("/metrics", include_in_schema=False)
    async def scrape(request: Request, caller: CurrentCaller) -> Response:
        if caller.tenant:
            raise errors.ApiError(403, "operator_only", "/metrics needs the key in api_key")
        return metrics.response(request.headers.get("accept", ""))

    @app.get("/", include_in_schema=False)
    async def root() -> RedirectResponse:
        return RedirectResponse("docs")

    return Recorder(Guard(Router(app, routers), settings, keyring), app, tracing)
