"""Events and control records as they travel: JSON objects. Unknown fields are ignored."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct, field

Id = str | int | float | None
Time = datetime | float  # RFC 3339, or seconds or milliseconds since 1970


class Reading(Struct, gc=False, omit_defaults=True):
    timestamp: Time
    sensor_id: Id
    flow: float | None = None
    speed: float | None = None
    occupancy: float | None = None
    density: float | None = None
    travel_time: float | None = None


class Order(Struct, gc=False, omit_defaults=True):
    timestamp: Time
    amount: float
    customer_id: Id = None
    order_id: Id = None
    type: Literal["purchase", "refund"] | None = None
    refund_id: Id = None
    currency: str | None = None
    updated_at: Time | None = None
    history: bool = False


class RecordHeader(Struct, gc=False):
    """The fields of a record that do not depend on the model."""

    id: Id


AS_WRITTEN = "ebbwatch_text"  # in a record: cells that became numbers, as the file wrote them, by column


class Control(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """An instruction that travels among a partition's events, so that a replay meets it at the same place."""

    action: str = field(name="ebbwatch_control")
    entity: str = ""
    time: int = 0
    details: dict[str, Any] = {}


TICK = "tick"  # moves the watermark on to `time`; `details["since"]` is the earliest time that the sender vouches for
REWIND = "rewind"  # moves it back to `time`
FORWARDED = "forwarded"  # `details["messages"]` were sent to other partitions, and belong on this one
USE_MODEL = "use_model"  # `entity` is the id of a model in the store
MARK = "mark"  # `entity` is an alert's id, and `details` what a person said of it
ERASE = "erase"  # `details["key"]` is the namespace's secret

# A sender that knows no sensor map says so in each reading and in its closing tick, with a field of this name.
UNMAPPED = "ebbwatch_unmapped"
