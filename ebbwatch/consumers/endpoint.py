"""/metrics, /healthz and /readyz, for a process that has no other web server."""

import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

import msgspec

from ebbwatch.consumers.metrics import CONTENT_TYPE, exposition
from ebbwatch.consumers.worker import Worker
from ebbwatch.errors import EbbwatchError

LOOPBACK = "127.0.0.1"
DEFAULT_PORTS = range(9470, 9534)  # the first that is free, so that several consumers can share a machine

log = logging.getLogger(__name__)


@contextmanager
def serving_metrics(address: str | None, workers: Sequence[Worker]) -> Iterator[str | None]:
    """Listen at the `metrics` setting, and give the URL. `workers` may be filled in later."""
    if address == "off":
        yield None
        return
    with _bind(address, workers) as server:
        host, port = server.server_address[:2]
        url = f"http://{f'[{host!s}]' if server.address_family == socket.AF_INET6 else host!s}:{port}"
        threading.Thread(target=server.serve_forever, args=[0.2], name="ebbwatch-metrics", daemon=True).start()
        log.info("Metrics are at %s/metrics, and health at /healthz and /readyz.", url)
        try:
            yield url
        finally:
            with suppress(OSError):
                server.socket.shutdown(socket.SHUT_RDWR)  # wakes its thread
            server.shutdown()


def _bind(address: str | None, workers: Sequence[Worker]) -> "_Server":
    if address is None:
        for port in DEFAULT_PORTS:
            with suppress(OSError):
                return _Server(LOOPBACK, port, workers)
    host, _, port_text = (address or "0").rpartition(":")
    try:
        return _Server(host.strip("[]") or LOOPBACK, int(port_text), workers)
    except (OSError, OverflowError) as error:
        raise EbbwatchError(
            f"Cannot serve metrics at {address}: {error}. Give --metrics a free port, or off."
        ) from None


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, workers: Sequence[Worker]) -> None:
        self.address_family, self.workers = socket.AF_INET6 if ":" in host else socket.AF_INET, workers
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        workers, path = self.server.workers, self.path.partition("?")[0]
        if path == "/metrics":
            self._answer(200, CONTENT_TYPE, exposition(workers))
        elif path in ("/healthz", "/readyz"):
            problems = [problem for worker in workers for problem in worker.problems]
            if path == "/readyz" and not problems and not (workers and all(worker.ready for worker in workers)):
                problems = ["The worker is starting, loading partitions or stopping."]
            body = msgspec.json.encode({"ok": not problems, "problems": problems})
            self._answer(503 if problems else 200, "application/json", body)
        else:
            self._answer(404, "text/plain", b"Try /metrics, /healthz or /readyz.\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _answer(self, status: int, content_type: str, body: bytes) -> None:
        with suppress(OSError):  # the scraper hung up
            self.send_response(status)
            self.send_header("content-type", content_type)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
