"""What every request passes before it is routed: its host, its origin, its token and its size."""

from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ebbwatch.web.access import Access, Right, is_loopback

MAX_BODY_BYTES = 16 << 20
MAX_FORM_BYTES = 16 << 10  # for a body that holds no events
PUBLIC = ("/healthz", "/sign-in", "/sign-out", "/docs", "/openapi.json", "/favicon.ico")
FOR_PROGRAMS = ("/v1/", "/metrics", "/healthz")
PREDICT = "/v1/predict"  # a POST that changes nothing

_EMPTY_TEXT = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"  # Plotly fills an empty <style> by script
HEADERS = {
    "content-security-policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_TEXT}; img-src 'self' data:; "
        "style-src-attr 'unsafe-inline'; "  # Plotly's heat maps set style attributes, which can load and run nothing
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "cache-control": "no-store",
}
_RAW_HEADERS = [(name.encode(), value.encode()) for name, value in HEADERS.items()]


def right_for(method: str, path: str) -> Right | None:
    """A new route needs a token without anyone having to remember it."""
    if path in PUBLIC or path.startswith("/static/"):
        return None
    return Right.READ if method in ("GET", "HEAD") or path == PREDICT else Right.WRITE


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path, received = Request(scope), scope["path"], 0
        request.state.rights = self._access.rights_of(request)
        most = MAX_BODY_BYTES if path.startswith(("/v1/events/", PREDICT)) else MAX_FORM_BYTES
        too_large = f"The body is over {most:,} bytes. Send less in each request."

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > most:
                raise HTTPException(413, too_large)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = dict(message["headers"])
                message["headers"] = [*message["headers"], *(each for each in _RAW_HEADERS if each[0] not in own)]
            await send(message)

        refusal = self._refusal(request, path)
        if not refusal and int(request.headers.get("content-length", 0)) > most:
            refusal = _error(413, too_large)
        await (refusal or self._app)(scope, receive_within_limit, send_with_headers)

    def _refusal(self, request: Request, path: str) -> Response | None:
        # A name that someone else points at this machine would make their page our origin. Tokens need no such check.
        if not self._access.tokens and not is_loopback(_host_name(request)):
            return _error(403, "With no tokens, use localhost or 127.0.0.1. To use another name, set the tokens.")
        if _is_cross_site(request) and not _is_link_to_page(request, path):
            return _error(403, "Requests from other web sites are refused.")
        right, held = right_for(request.method, path), request.state.rights
        if right is None or right in held:
            return None
        if right is Right.READ and not path.startswith(FOR_PROGRAMS):
            here = "?".join(filter(None, [path, request.scope["query_string"].decode("latin-1")]))
            return RedirectResponse(f"/sign-in?{urlencode({'next': here})}", 303)
        advice = f"This needs the {right} token, EBBWATCH_{right.name}_TOKEN. Send it as `Authorization: Bearer TOKEN`."
        return _error(403, advice) if held else _error(401, advice, {"www-authenticate": "Bearer"})


def _host_name(request: Request) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    return ""


def _is_cross_site(request: Request) -> bool:
    """Another port of this machine is another site. A program sends neither header."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site:
        return site not in ("same-origin", "none")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _is_link_to_page(request: Request, path: str) -> bool:
    is_navigation = request.method == "GET" and request.headers.get("sec-fetch-dest") == "document"
    return is_navigation and not path.startswith(FOR_PROGRAMS)


def _error(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status, headers)
