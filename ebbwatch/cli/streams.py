"""ebbwatch produce and bridge."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from ebbwatch.cli.files import any_file_flags
from ebbwatch.cli.options import (
    AsJson,
    SensorsFile,
    StreamName,
    Timezone,
    known_stream,
    pairs,
    server_flags,
    with_flags,
)
from ebbwatch.cli.output import note, print_json, progress_bar, spare_inputs
from ebbwatch.errors import EbbwatchError

if TYPE_CHECKING:
    from ebbwatch.events.files import ReadOptions
    from ebbwatch.settings import Settings

app = typer.Typer()


@app.command()
@with_flags(settings=server_flags, options=any_file_flags)
def produce(
    stream: StreamName,
    settings: "Settings",
    options: "ReadOptions",
    files: Annotated[list[Path] | None, Argument(metavar="[FILE]...", help="- is standard input.")] = None,
    simulate: Annotated[
        bool, Option("--simulate", help="Send simulated history; with --speed, carry on live.")
    ] = False,
    speed: Annotated[float | None, Option(metavar="N", help="Send N times as fast as events happened.")] = None,
    sensors: SensorsFile = None,
    model: Annotated[Path | None, Option(metavar="DIR", help="Take the sensor map and time zone from a model.")] = None,
    timezone: Timezone = None,
    as_json: AsJson = False,
) -> None:
    """Send files or simulated events to a stream, in order of time."""
    from ebbwatch.events.files import read_sensors
    from ebbwatch.events.stream import STREAMS
    from ebbwatch.models.folder import Model
    from ebbwatch.producers import produce as jobs
    from ebbwatch.settings import load_settings

    if bool(files) == simulate:
        raise EbbwatchError("Name the files to send, or give --simulate, but not both.")
    spare_inputs([*(files or ()), sensors], options.rejects)
    if sensors and not STREAMS[stream].uses_sensor_map:
        raise EbbwatchError("--sensors is for traffic. Leave it out.")
    if timezone:
        settings = load_settings(**settings.model_dump(exclude_unset=True) | {"timezone": timezone})
    sensor_map, given = (
        read_sensors(sensors, options) if sensors else None,
        Model.load(model, stream) if model else None,
    )
    with progress_bar(f"Sending {stream}") as bar:
        if files:
            done = jobs.produce(
                settings, stream, files, options, sensors=sensor_map, model=given, speed=speed, progress=bar
            )
        else:
            done = jobs.produce_simulated(settings, stream, sensors=sensor_map, model=given, speed=speed, progress=bar)
    if as_json:
        print_json({"sent": done.sent, "rejected": done.rejected, "duplicate": done.duplicates})
    else:
        place = settings.topic(stream) if settings.kafka else f"the {stream} log in {settings.state}"
        note(f"Sent {done.sent:,} {'simulated ' if simulate else ''}events to {place}.")


@app.command()
@with_flags(settings=server_flags)
def bridge(
    kind: Annotated[
        Literal["segment", "shopify", "debezium", "json"], Argument(metavar="segment|shopify|debezium|json")
    ],
    topic: Annotated[str, Argument(metavar="TOPIC", help="The topic that your application writes.")],
    settings: "Settings",
    fields: Annotated[
        list[str] | None, Option("--field", "--column", metavar="FIELD=PATH", help="Where a field is: customer.id.")
    ] = None,
    stream: Annotated[
        str | None, Option(callback=known_stream, help="What the messages are. Readings and orders are told apart.")
    ] = None,
    sensors: SensorsFile = None,
    drain: Annotated[bool, Option("--drain", help="Stop at the end of the topic.")] = False,
    from_start: Annotated[bool, Option("--from-start", help="Read the topic again. Repeats count once.")] = False,
    as_json: AsJson = False,
) -> None:
    """Publish an existing topic's messages as keyed ebbwatch events."""
    import signal

    from ebbwatch.consumers.service import tuned_interpreter
    from ebbwatch.events.files import read_sensors
    from ebbwatch.producers.bridge.loop import Bridge

    paths, sensor_map = pairs("--field", fields, "customer_id=user.id"), read_sensors(sensors) if sensors else None
    with Bridge(settings, kind, topic, paths, stream=stream, sensors=sensor_map, from_start=from_start) as running:
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: running.stopping.set())
        with tuned_interpreter():
            running.run(drain)
    if as_json:
        print_json({"messages": running.counts})
    else:
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in running.counts.items())
        note(f"{sum(running.counts.values()):,} messages: {outcomes}.")
