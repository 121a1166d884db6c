"""The commands that look after a workspace's runs."""

import gc
from typing import Annotated

from typer import Argument, Option

from meshrun.cli.options import RUN, Json
from meshrun.cli.terminal import show
from meshrun.config.workspace import Workspace
from meshrun.reports import inventory


def runs(
    experiment: Annotated[str | None, Argument(help="By default, every experiment.")] = None,
    sort: Annotated[
        str | None,
        Option(metavar="METRIC", help="The best first, as by validation_loss; or bytes."),
    ] = None,
    every: Annotated[
        bool, Option("--all", help=f"Show more than {inventory.MOST_ROWS} runs an experiment.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List runs, the newest first: their state, the settings that differ, metrics and size."""
    from meshrun.workflows.listing import list_runs

    gc.disable()  # the records make no garbage, and there are many to scan
    workspace, most = Workspace.find(), None if every else inventory.MOST_ROWS
    rows = list_runs(experiment, sort=sort, workspace=workspace)
    show(rows, "" if as_json else inventory.runs(rows, workspace.home, sort, most), as_json=as_json)


def clean(
    chosen: Annotated[list[str] | None, Argument(metavar="[RUN]...", help=RUN)] = None,
    keep: Annotated[
        int | None, Option(metavar="N", help="Choose all but the N newest runs of each experiment.")
    ] = None,
    checkpoints: Annotated[
        bool,
        Option(
            "--checkpoints", help="Remove only checkpoints: of the chosen runs, or else of all."
        ),
    ] = False,
    caches: Annotated[bool, Option("--caches", help="Remove the caches in .meshrun/.")] = False,
    yes: Annotated[bool, Option("--yes", help="Do it. Without this, nothing is changed.")] = False,
    as_json: Json = False,
) -> None:
    """Show what takes the disk, and free it with --yes.

    It keeps runs that are running, registered, or named by init_from, and your own files.
    """
    from meshrun.workflows.clean import clean

    workspace = Workspace.find()
    result = clean(
        chosen or [],
        keep=keep,
        checkpoints=checkpoints,
        caches=caches,
        yes=yes,
        workspace=workspace,
    )
    show(result, inventory.cleaning(result, workspace.home, done=yes), as_json=as_json)
