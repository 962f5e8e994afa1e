"""A process that runs workers: JSON logs on request, a clean stop on a signal, and an interpreter tuned for them."""

import gc
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec

from ebbwatch.errors import EbbwatchError

SWITCH_SECONDS = 0.0005  # a request or a relay gives up the interpreter at each query; a worker would keep it 5 ms
YOUNG_OBJECTS = 300_000  # more than a batch or a page makes, or they would set off full collections of a large heap

log = logging.getLogger("ebbwatch")


class JsonLines(logging.Formatter):
    def __init__(self, **context: str) -> None:
        super().__init__()
        self._context = context

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **self._context,
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return msgspec.json.encode(fields).decode()


@contextmanager
def logging_as(log_format: str, **context: str) -> Iterator[None]:
    """With "json", every line on standard error is JSON, the one that ends the process too."""
    if log_format != "json":
        yield
        return
    for handler in log.handlers:
        handler.setFormatter(JsonLines(**context))
    try:
        yield
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, EbbwatchError))
        raise SystemExit(1) from None


@contextmanager
def stopping_on_signals() -> Iterator[threading.Event]:
    """SIGTERM or Ctrl-C sets the event. A second one ends the process at once, which loses nothing either."""
    stopping = threading.Event()

    def stop(number: int, _: object) -> None:
        stopping.set()
        signal.signal(number, signal.SIG_DFL)

    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        yield stopping
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def tuned_interpreter() -> Iterator[None]:
    switch_s, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        yield
    finally:
        sys.setswitchinterval(switch_s)
        gc.set_threshold(*thresholds)
