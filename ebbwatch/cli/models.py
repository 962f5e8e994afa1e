"""ebbwatch models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from ebbwatch.cli.options import AsJson, known_stream, server_flags, with_flags
from ebbwatch.cli.output import note, print_json, print_table

if TYPE_CHECKING:
    from ebbwatch.consumers.rollout import ModelChange
    from ebbwatch.settings import Settings

models = typer.Typer(help="Change the model of a running stream.", no_args_is_help=True)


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
    stream: Annotated[str | None, Argument(metavar="[traffic|orders|records]", callback=known_stream)] = None,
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


def _report(change: "ModelChange", as_json: bool) -> None:
    if as_json:
        print_json(change)
    elif change.committed:
        note(f"The {change.stream} stream now uses model {change.model}. `ebbwatch models rollback` undoes this.")
    else:
        note(f"Model {change.model} is queued. It takes over when a {change.stream} consumer reaches it.")
