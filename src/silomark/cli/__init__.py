"""The command line: parse, call, print. Results go to stdout and progress to stderr."""

from collections.abc import Callable
from typing import Annotated

import typer

import silomark
from silomark.cli import (
    coordinator,
    keys,
    marks,
    models,
    privacy,
    release,
    site,
    statistics,
    studies,
    suspects,
)
from silomark.cli.output import exiting_cleanly

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    studies.demo,
    studies.init,
    studies.train,
    statistics.stats,
    models.predict,
    models.evaluate,
    marks.mark,
    marks.verify,
    marks.trace,
    marks.stress,
    suspects.queries,
    suspects.compare,
    privacy.budget,
    privacy.ledger,
    privacy.privatize,
    release.audit,
    release.drill,
    release.scan,
    release.sanitize,
    release.check_code,
):
    app.command()(exiting_cleanly(command))

_GROUPS: dict[str, tuple[str, tuple[Callable[..., None], ...]]] = {
    "key": ("Inspect, protect or export an owner key.", (keys.inspect, keys.protect, keys.export)),
    "coordinator": (
        "Run a study across machines, as its coordinator.",
        (
            coordinator.open_,
            coordinator.approve,
            coordinator.remove,
            coordinator.start,
            coordinator.status,
        ),
    ),
    "site": (
        "Take part in a study across machines.",
        (site.join, site.accept, site.start, site.status),
    ),
}
for name, (purpose, actions) in _GROUPS.items():
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(group, name=name, help=purpose)
    for action in actions:
        group.command(action.__name__.rstrip("_"))(exiting_cleanly(action))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"silomark {silomark.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train a model together under encryption, and prove afterwards that it is yours.

    Exit 0 is success or "yes", 1 is a negative verdict, and 2 is bad input or failure.
    """


def main() -> None:
    app(prog_name="silomark")
