"""The API and the console as one application."""

from functools import cache

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from ebbwatch.errors import ConflictError, EbbwatchError, NotFoundError, TooLargeError, UnavailableError
from ebbwatch.web import api, console
from ebbwatch.web.access import Access
from ebbwatch.web.api.openapi import describe
from ebbwatch.web.backend import Backend
from ebbwatch.web.console.pages import error_page
from ebbwatch.web.guard import FOR_PROGRAMS, Guard

_STATUSES: dict[type, int] = {NotFoundError: 404, ConflictError: 409, TooLargeError: 413, UnavailableError: 503}
_EXPLAINED = EbbwatchError, HTTPException, RequestValidationError, ClientDisconnect


def create_app(backend: Backend, access: Access, notice: str = "") -> ASGIApp:
    """`notice` stands on every page of the console."""
    app = FastAPI(
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=Response,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend, app.state.access, app.state.notice = backend, access, notice
    for router in api.ROUTERS:
        app.include_router(router)
    for router in console.ROUTERS:
        app.include_router(router, include_in_schema=False)
    app.openapi = cache(lambda: describe(app))  # type: ignore[method-assign]
    for kind in _EXPLAINED:
        app.add_exception_handler(kind, _explain)

    return Guard(app, access)


async def _explain(request: Request, error: Exception) -> Response:
    status, detail, headers = _STATUSES.get(type(error), 400), str(error), None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
        if status == 404:
            detail = "There is nothing at this address. /docs lists the API."
    elif isinstance(error, RequestValidationError):
        faults = (f"{' '.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        status, detail = 422, f"Correct the request. {'; '.join(faults)}."
    if request.scope["path"].startswith(FOR_PROGRAMS):
        return JSONResponse({"detail": detail}, status, headers)
    return error_page(request, status, detail)
