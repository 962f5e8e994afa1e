"""ebbwatch consume, doctor, rejects, refused and models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from ebbwatch.cli.options import AsJson, ModelFolder, SensorsFile, server_flags, stream_flags, with_flags
from ebbwatch.cli.output import counts_line, note, print_json, print_table

if TYPE_CHECKING:
    from ebbwatch.consumers.rollout import Change
    from ebbwatch.events.alerts import Alert
    from ebbwatch.settings import Settings

app = typer.Typer()
rejects = typer.Typer(help="Events that were set aside, with their reasons.", no_args_is_help=True)
refused = typer.Typer(help="Alerts that a receiver would not take.", no_args_is_help=True)
models = typer.Typer(help="Change the model of a running stream.", no_args_is_help=True)
app.add_typer(rejects, name="rejects")
app.add_typer(refused, name="refused")
app.add_typer(models, name="models")

StreamName = Literal["traffic", "orders", "records"]
AnyStream = Annotated[StreamName | None, Argument(metavar="[traffic|orders|records]", help="All, if left out.")]
Reason = Annotated[str, Option(metavar="TEXT", help="Only those whose reason holds this text.")]
Destination = Annotated[str | None, Option(metavar="NAME", help="Only this receiver's, as `list` names it.")]


@app.command()
@with_flags(settings=stream_flags)
def consume(
    stream: Annotated[StreamName, Argument(metavar="traffic|orders|records")],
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
        from ebbwatch.consumers.record_scores import ScoresFile
        from ebbwatch.consumers.worker import Worker
        from ebbwatch.engine.processor import Setup
        from ebbwatch.models.folder import Model

        sensor_map, scores_file = None, ScoresFile(scores, stream) if scores else None
        if sensors:
            from ebbwatch.events.files import ReadOptions, read_sensors

            sensor_map = read_sensors(sensors, ReadOptions())
        setup = Setup(Model.load(model, stream) if model else None, settings.site_choices, sensor_map)
        with (
            tuned_interpreter(),
            Worker(settings, stream, setup, None if as_json else _print_alerts, resync) as worker,
            serving_metrics(settings.metrics, [worker]),
        ):
            worker.stopping, worker.engine.observer = stop, scores_file
            worker.run(drain)
        if as_json:
            print_json({"events": worker.counts, "alerts": worker.tally.alerts.total()})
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


@rejects.command("list")
@with_flags(settings=server_flags)
def list_rejects(settings: "Settings", stream: AnyStream = None, reason: Reason = "", as_json: AsJson = False) -> None:
    """Show each with its origin, reason and the start of its payload. --json gives whole payloads."""
    from ebbwatch.consumers.rejects import read_rejects

    found = read_rejects(settings, stream, reason)
    if as_json:
        print_json(found)
        return
    for reject in found:
        payload = reject.payload[:200] + "..." * (len(reject.payload) > 200)
        print(_printable(f"{reject.origin}: {reject.reason}"), _printable(payload), sep="\n    ")
    note(f"{len(found):,} rejected events.")


@rejects.command("replay")
@with_flags(settings=server_flags)
def replay(settings: "Settings", stream: AnyStream = None, reason: Reason = "", as_json: AsJson = False) -> None:
    """Send well-formed events again, each to its own partition. Malformed ones stay."""
    from ebbwatch.consumers.rejects import replay_rejects

    sent, left = replay_rejects(settings, stream, reason)
    if as_json:
        print_json({"replayed": sent, "left": left})
    else:
        advice = f" {left:,} are malformed: send them again corrected, then `ebbwatch rejects discard`." if left else ""
        note(f"Sent {sent:,} events again.{advice}")


@rejects.command("discard")
@with_flags(settings=server_flags)
def discard(
    settings: "Settings",
    stream: AnyStream = None,
    reason: Reason = "",
    yes: Annotated[bool, Option("--yes", prompt="Delete these rejected events for good?", help="Do not ask.")] = False,
) -> None:
    """Delete rejected events for good."""
    from ebbwatch.consumers.rejects import discard_rejects

    if not yes:
        raise typer.Abort
    note(f"Deleted {discard_rejects(settings, stream, reason):,} rejected events.")


@refused.command("list")
@with_flags(settings=server_flags)
def list_refused(settings: "Settings", destination: Destination = None, as_json: AsJson = False) -> None:
    """Show each with the receiver's answer. Workers keep trying them. --json gives whole alerts."""
    from ebbwatch.consumers.delivery.refused import read_refused
    from ebbwatch.state import open_store

    with open_store(settings, create=False) as store:
        found = [row for row in read_refused(store, destination) if not row.passed]
    if as_json:
        print_json(
            [{name: getattr(row, name) for name in ("destination", "since", "reason", "alert")} for row in found]
        )
        return
    for row in found:
        print(f"{row.destination}, since {row.since:%Y-%m-%d %H:%M} UTC: {row.reason}")
        print(_printable(f"    {row.alert.id} {row.alert.kind} {row.alert.status}: {row.alert.summary}"))
    note(f"{len(found):,} messages wait.")


@refused.command("discard")
@with_flags(settings=server_flags)
def give_up(
    settings: "Settings",
    alert_id: Annotated[str | None, Argument(metavar="[ID]", help="An alert's id. All, if left out.")] = None,
    destination: Destination = None,
    yes: Annotated[bool, Option("--yes", prompt="Never deliver these alerts?", help="Do not ask.")] = False,
) -> None:
    """Stop trying to deliver them."""
    from ebbwatch.consumers.delivery.refused import discard_refused
    from ebbwatch.state import open_store

    if not yes:
        raise typer.Abort
    with open_store(settings, create=False) as store:
        note(f"Gave up {discard_refused(store, destination, alert_id):,} alerts.")


@models.command("use")
@with_flags(settings=server_flags)
def use(
    model: Annotated[Path, Argument(metavar="DIR|ID", help="A folder that `train` wrote, or an id from `list`.")],
    settings: "Settings",
    as_json: AsJson = False,
) -> None:
    """Check a model and swap it in, with no restart. One that fails the check changes nothing."""
    from ebbwatch.consumers.rollout import use_model

    _report(use_model(settings, model), as_json)


@models.command("rollback")
@with_flags(settings=server_flags)
def rollback(
    settings: "Settings",
    stream: Annotated[StreamName | None, Argument(metavar="[traffic|orders|records]")] = None,
    as_json: AsJson = False,
) -> None:
    """Go back to the model that was in use before."""
    from ebbwatch.consumers.rollout import roll_back

    _report(roll_back(settings, stream), as_json)


@models.command("list")
@with_flags(settings=server_flags)
def list_stored(settings: "Settings", as_json: AsJson = False) -> None:
    """Show the models in the store."""
    from ebbwatch.consumers.rollout import list_models

    listed = list_models(settings)
    if as_json:
        print_json(listed)
    elif not listed:
        note("The store holds no model. Add one with `ebbwatch models use DIR` or `consume --model DIR`.")
    else:
        rows = []
        for each in listed:
            use = f"in use on {each.partitions} partitions" if each.partitions else "previous" * each.previous
            rows.append((each.id, each.stream, each.algorithm, each.trained_until and each.trained_until.date(), use))
        print_table(("id", "stream", "algorithm", "trained until", "use"), rows)


def _given(**flags: str | None) -> dict[str, str]:
    return {name: value for name, value in flags.items() if value is not None}


def _print_alerts(alerts: list["Alert"]) -> None:
    import msgspec

    print(msgspec.json.Encoder().encode_lines(alerts).decode(), end="", flush=True)


def _printable(text: str) -> str:
    """A payload must not drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _report(change: "Change", as_json: bool) -> None:
    if as_json:
        print_json(change)
    elif change.committed:
        note(f"The {change.stream} stream now uses model {change.model}. `ebbwatch models rollback` undoes this.")
    else:
        note(f"Model {change.model} is queued. It takes over when a {change.stream} consumer reaches it.")
