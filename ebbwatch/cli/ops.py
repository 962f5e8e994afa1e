"""ebbwatch consume and doctor, and the groups that operations use beside them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from ebbwatch.cli.files import order_flags
from ebbwatch.cli.models import models
from ebbwatch.cli.options import AsJson, ModelFolder, SensorsFile, StreamName, server_flags, stream_flags, with_flags
from ebbwatch.cli.output import counts_line, note, print_json, write_alerts
from ebbwatch.cli.set_aside import refused, rejects
from ebbwatch.errors import EbbwatchError

if TYPE_CHECKING:
    from ebbwatch.events.files import ReadOptions
    from ebbwatch.settings import Settings

app = typer.Typer()
app.add_typer(rejects, name="rejects")
app.add_typer(refused, name="refused")
app.add_typer(models, name="models")


@app.command()
@with_flags(settings=stream_flags)
def consume(
    stream: StreamName,
    settings: "Settings",
    model: ModelFolder = None,
    sensors: SensorsFile = None,
    drain: Annotated[bool, Option("--drain", help="Stop at the end of the topic.")] = False,
    scores: Annotated[
        Path | None, Option(metavar="F.jsonl", help="Append each record's score and reasons. For records.")
    ] = None,
    metrics: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT|off", help="Metrics and health. 127.0.0.1, at the first free port from 9470."),
    ] = None,
    log_format: Annotated[Literal["text", "json"] | None, Option(help="Of standard error. text.")] = None,
    resync: Annotated[bool, Option("--resync", help="Keep the state although the topic was recreated or cut.")] = False,
    as_json: AsJson = False,
) -> None:
    """Score a live stream. Alerts go to the alerts topic and, as JSON lines, to standard output."""
    import logging

    from ebbwatch.consumers.service import logging_as, stopping_on_signals, tuned_interpreter
    from ebbwatch.settings import load_settings

    settings = load_settings(**settings.model_dump(exclude_unset=True) | _given(metrics=metrics, log_format=log_format))
    with logging_as(settings.log_format, stream=stream, namespace=settings.namespace), stopping_on_signals() as stop:
        from ebbwatch.consumers.endpoint import serving_metrics
        from ebbwatch.consumers.worker import Worker
        from ebbwatch.engine.processor import Setup
        from ebbwatch.events.stream import STREAMS
        from ebbwatch.models.folder import Model
        from ebbwatch.streams.records.scores_file import ScoresFile

        if sensors and not STREAMS[stream].uses_sensor_map:
            raise EbbwatchError("--sensors is for traffic. Leave it out.")
        sensor_map, scores_file = None, ScoresFile(scores, stream) if scores else None
        if sensors:
            from ebbwatch.events.files import ReadOptions, read_sensors

            sensor_map = read_sensors(sensors, ReadOptions())
        setup = Setup(Model.load(model, stream) if model else None, settings.site_choices, sensor_map)
        with (
            tuned_interpreter(),
            Worker(settings, stream, setup, None if as_json else write_alerts, resync) as worker,
            serving_metrics(settings.metrics, [worker]),
        ):
            worker.stopping, worker.engine.observer = stop, scores_file
            worker.run(drain)
        if as_json:
            print_json({"events": worker.counts, "alerts": worker.counters.alerts.total()})
        else:
            logging.getLogger(__name__).info(counts_line(worker.counts))


@app.command()
@with_flags(settings=server_flags)
def doctor(settings: "Settings", model: ModelFolder = None, as_json: AsJson = False) -> None:
    """Check servers, topics, state, receivers and models, and say what to change. Exits with 1 on an error."""
    from ebbwatch.consumers.doctor import examine

    findings = examine(settings, model)
    is_sound = all(finding.level != "error" for finding in findings)
    if as_json:
        print_json({"ok": is_sound, "findings": findings})
    else:
        for finding in findings:
            print(f"{finding.level:<8} {finding.subject:<8} {finding.message}")
    raise typer.Exit(0 if is_sound else 1)


@app.command()
@with_flags(settings=server_flags, options=order_flags)
def repair(
    stream: StreamName,
    settings: "Settings",
    options: "ReadOptions",
    files: Annotated[
        list[Path] | None, Argument(metavar="[FILE]...", help="Order history, if the topic no longer has it.")
    ] = None,
    to: Annotated[str | None, Option(metavar="TIME", help="Go back to this time. Found from the state.")] = None,
    as_json: AsJson = False,
) -> None:
    """Undo what a wrong date did to a stream's state, as `doctor` reports it."""
    from ebbwatch.consumers import repair as job
    from ebbwatch.events.times import to_ms

    done = job.repair(settings, stream, to_ms(to, settings.timezone or "UTC") if to else None, files, options)
    if as_json:
        print_json(done)
    else:
        note(" ".join([f"Rewound {done.rewound} partitions, and sent {done.resent:,} events again.", done.left or ""]))


def _given(**flags: str | None) -> dict[str, str]:
    return {name: value for name, value in flags.items() if value is not None}
