"""The streams' names. It imports nothing heavy, so that `--help` can use it."""

from typing import Literal

StreamName = Literal["traffic", "orders", "records"]
