"""What a change of sensor map does to a partition's tables: sensors leave, arrive, and get other neighbours."""

import msgspec
import numpy as np

from ebbwatch.compiled import Ints, Rows
from ebbwatch.engine.traffic.memory import Memory
from ebbwatch.events.times import NEVER, NO_TIME
from ebbwatch.models.traffic import admission, episodes, held
from ebbwatch.models.traffic.pages import rows_of
from ebbwatch.models.traffic.reports import WIDTH
from ebbwatch.state.journal import Journal
from ebbwatch.state.tables import Table


def pack(memory: Memory, row: int) -> bytes:
    """All that is known of a sensor, as a small state of its own, so that any later release can read it."""
    journal, waiting = Journal([]), np.empty(memory.queues.rows["size"][row], held.ENTRY)
    admission.take_held(memory.held(0), row, waiting)
    parts = {"held": waiting}
    for name, (table, at) in _places(memory, row).items():
        parts[name] = np.where(at >= 0, table.rows[at], table.blank)
    for name, rows in parts.items():
        if len(rows):
            journal.state.table(name, rows.dtype).restore(np.arange(len(rows)), rows)
    return msgspec.msgpack.encode(journal.changes()[0])


def unpack(memory: Memory, row: int, packed: bytes, clock: int) -> Rows:
    """Readings may have come here first, so whichever has seen more is kept. Returns the readings that were held."""
    state, sensor = Journal(msgspec.msgpack.decode(packed)).state, memory.sensors.rows[row]
    places = _places(memory, row, claim=True)
    came = {name: state.table(name, table.rows.dtype).rows[: len(at)] for name, (table, at) in places.items()}
    here = {name: table.rows[at] for name, (table, at) in places.items()}
    is_new = sensor["readings"] == 0
    has_seen_more = came["channels"]["updates"] > here["channels"]["updates"]
    taken = {
        "sensors": np.array([is_new]),
        "latest": np.array([is_new]),
        "channels": has_seen_more,
        "hours": has_seen_more,
        "cells": came["cells"]["updates"] > here["cells"]["updates"],
        "samples": came["samples"]["time"] > here["samples"]["time"],
    }
    for name, (table, at) in places.items():
        table.rows[at[taken[name]]], table.dirty[at] = came[name][taken[name]], True
    memory.latest.rows["sensor"][row] = row
    if not here["sensors"]["mute_until"][0]:
        sensor["mute_from"], sensor["mute_until"] = came["sensors"][["mute_from", "mute_until"]][0]
    sensor["retired"] |= came["sensors"]["retired"][0]
    if is_new:  # if it is dead, that is for this partition to find and report
        sensor["heard"] = sensor["heard"] if sensor["quiet"] else max(clock, sensor["heard"])
        sensor["quiet"] = 0
        memory.feed.rows["next_check"], memory.feed.dirty[0] = min(memory.feed.rows["next_check"][0], clock), True
    waiting = state.table("held", held.ENTRY)
    return waiting.rows[: waiting.size]


def forget(memory: Memory, rows: Ints) -> None:
    for row in rows.tolist():
        for table, at in _places(memory, row).values():
            table.rows[at[at >= 0]], table.dirty[at[at >= 0]] = table.blank, True
    memory.ids.forget(rows)
    memory.lay_out()
    fit_to_roads(memory)


def fit_to_roads(memory: Memory) -> None:
    """Let go of whatever still ties a sensor to one that is no longer on its road."""
    roads, road_of = memory.roads.rows, memory.places["road"]
    for number in np.flatnonzero(roads["due"] != NEVER).tolist():
        if road_of[roads["member"][number]] != number:
            roads["due"][number], memory.roads.dirty[number] = NEVER, True
    for at in np.flatnonzero(memory.episodes.rows["active"] != NO_TIME).tolist():
        episode, own = memory.episodes.rows[at], at // episodes.KINDS
        first, last = memory.places[episode["first"]], memory.places[episode["last"]]
        if not first["line"] == memory.places["line"][own] == last["line"] or first["position"] > last["position"]:
            episode["first"], episode["last"], memory.episodes.dirty[at] = own, own, True
    reopen_lines(memory)


def reopen_lines(memory: Memory) -> None:
    """Have every line that holds readings look at them again."""
    lines, holding = memory.lines.rows, np.flatnonzero(memory.queues.rows["size"])
    timed, numbers = np.flatnonzero(lines["due"] != NEVER), memory.places["line"][holding]
    lines["due"][timed], lines["awaited"][timed], memory.lines.dirty[timed] = NEVER, 0, True
    if len(holding):
        lines["due"][numbers], lines["member"][numbers], memory.lines.dirty[numbers] = NO_TIME, holding, True
        memory.feed.rows["next_release"], memory.feed.dirty[0] = NO_TIME, True


def _places(memory: Memory, row: int, claim: bool = False) -> dict[str, tuple[Table, Ints]]:
    """Each table that tells about the sensor alone, with its rows there. A paged row that was never used is -1."""
    own, measures = np.array([row]), np.arange(row * WIDTH, (row + 1) * WIDTH)
    return {
        "sensors": (memory.sensors, own),
        "latest": (memory.latest, own),
        "channels": (memory.channels, measures),
        "hours": (memory.hours, measures),
        "cells": (memory.cells, rows_of(memory.cell_pages.rows, row, memory.cell_pages.dirty if claim else None)),
        "samples": (
            memory.samples,
            rows_of(memory.sample_pages.rows, row, memory.sample_pages.dirty if claim else None),
        ),
    }
