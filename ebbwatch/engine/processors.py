"""The processor for each stream, imported only when it is needed."""

from importlib import import_module
from typing import Any

from ebbwatch.engine.processor import Processor


def processor_for(stream: str) -> type[Processor[Any]]:
    kind: type[Processor[Any]] = getattr(
        import_module(f"ebbwatch.streams.{stream}.processor"), f"{stream.title()}Processor"
    )
    return kind
