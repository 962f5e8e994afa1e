"""Styles and scripts, all from this package or from Plotly's."""

import gzip
import mimetypes
import re
from functools import cache
from hashlib import sha256
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request, Response
from plotly.offline import get_plotlyjs

from ebbwatch.reports.page import STATIC

router = APIRouter()


@cache
def _assets() -> dict[str, bytes]:
    found = [*STATIC.iterdir(), *(files(__package__) / "static").iterdir()]
    return {file.name: file.read_bytes() for file in found} | {"plotly.js": _plotly().encode()}


def _plotly() -> str:
    """Without the step that adds the style sheet for maps: no page has one, and the security policy would refuse it."""
    return re.sub(r'if\(!document\.getElementById\("[0-9a-f]{64}"\)\)', "if(false)", get_plotlyjs())


@cache
def _compressed(name: str) -> bytes:
    return gzip.compress(_assets()[name], compresslevel=4)


@cache
def asset_url(name: str) -> str:
    """It changes with the content, so a browser may keep the file for good."""
    return f"/static/{name}?v={sha256(_assets()[name]).hexdigest()[:10]}"


@router.get("/static/{name}")
def asset(name: str, request: Request) -> Response:
    if name not in _assets():
        raise HTTPException(404)
    content, headers = _assets()[name], {"cache-control": "max-age=31536000, immutable", "vary": "accept-encoding"}
    if "gzip" in request.headers.get("accept-encoding", ""):
        content, headers["content-encoding"] = _compressed(name), "gzip"
    return Response(content, headers=headers, media_type=mimetypes.guess_type(name)[0])


@router.get("/favicon.ico")
def icon(request: Request) -> Response:
    return asset("icon.svg", request)
