"""Health, status and metrics."""

import msgspec
from fastapi import APIRouter, Request, Response

from ebbwatch.consumers.metrics import CONTENT_TYPE, exposition
from ebbwatch.events.stream import STREAMS
from ebbwatch.web.access import Right
from ebbwatch.web.api.common import Served, answers, as_json
from ebbwatch.web.backend.status import StreamStatus

router = APIRouter(tags=["System"])


class Health(msgspec.Struct):
    """`problems` may name servers, so it is empty without the read token."""

    ok: bool
    problems: list[str]


class Streams(msgspec.Struct):
    streams: list[StreamStatus]


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", responses=answers(Health, 200, 503))
async def health(request: Request, backend: Served) -> Response:
    """503 while Kafka or the store is away, or an embedded worker has stalled or stopped."""
    problems = backend.status.problems
    return as_json(Health(not problems, problems * (Right.READ in request.state.rights)), 503 if problems else 200)


@router.get("/v1/status", responses=answers(Streams))
def stream_status(backend: Served) -> Response:
    """Each stream's events by outcome, throughput, lag and model."""
    return as_json(Streams(list(map(backend.status.of, STREAMS))))


@router.get("/metrics", responses=answers(str, media_type="text/plain"))
def metrics(backend: Served) -> Response:
    """The embedded workers' Prometheus metrics. Consumers on Kafka serve their own."""
    return Response(exposition(list(backend.workers.running.values())), media_type=CONTENT_TYPE)
