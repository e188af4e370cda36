"""Serves the routes that take a body, bypassing FastAPI.

FastAPI still describes these routes in the OpenAPI page. But for a small request, its middleware,
routing and dependencies would cost more than all the other work together.
"""

import traceback
from collections.abc import Iterable, Sequence
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from ..errors import ApiError, answer_error
from .uploads import FORM_TYPE, RAW_TYPES, Upload


def takes(shape: type[BaseModel]) -> Sequence[Any]:
    """The `dependencies` that put a route's body into the OpenAPI description."""

    def describe(body: shape) -> None:  # type: ignore[valid-type]
        """It is never called."""

    return [Depends(describe)]


class UploadRoute(APIRoute):
    """A route whose POST function takes only an `Upload`, and returns a response."""

    def check_type(self, upload: Upload) -> None:
        if upload.media_type == "application/json":
            return
        # A web page can post a form to any site without asking, but the guard refuses its origin.
        takes_files = self.name == "submit"
        if not (takes_files and (upload.is_raw or upload.media_type == FORM_TYPE)):
            others = f", or a file as {', '.join(RAW_TYPES)} or {FORM_TYPE}" if takes_files else ""
            message = f"send the body with Content-Type: application/json{others}"
            raise ApiError(415, "not_json", message)


class Router:
    """Serves the POSTs to each UploadRoute of these routers, and leaves all else to the app."""

    def __init__(self, app: FastAPI, routers: Iterable[APIRouter]) -> None:
        self._app = app
        routes = (route for router in routers for route in router.routes)
        self._routes = [r for r in routes if isinstance(r, UploadRoute) and r.methods == {"POST"}]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for route in self._routes if scope.get("method") == "POST" else ():
            if found := route.path_regex.match(scope["path"]):
                scope.update(app=self._app, route=route, path_params=found.groupdict())
                return await _serve(route, Upload(scope, receive), send)
        return await self._app(scope, receive, send)


async def _serve(route: UploadRoute, upload: Upload, send: Send) -> None:
    try:
        try:
            route.check_type(upload)
            response = await route.endpoint(upload)
        except Exception as error:
            upload.release()
            # The frames are in a cycle with the error, and would keep the body in memory.
            traceback.clear_frames(error.__traceback__)
            return await answer_error(error, upload.scope, upload.receive, send)
        upload.release()
        await response(upload.scope, upload.receive, send)
    finally:
        upload.release()
        on_end, upload.on_end = upload.on_end, None  # It would be in a cycle with the upload.
        if on_end:
            await on_end()
