"""The commands that keep a model up to date."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from meshrun.cli.options import Experiment, Json, Set
from meshrun.cli.terminal import describe_links, show
from meshrun.config.workspace import Workspace
from meshrun.errors import Terminated
from meshrun.progress import log

Revision = Annotated[
    str | None,
    Option(metavar="REV", help="Take parameters and model code from this branch, tag or commit."),
]


def retrain(
    experiment: Experiment,
    force: Annotated[bool, Option("--force", help="Train even if nothing has changed.")] = False,
    accept_labels: Annotated[
        bool, Option("--accept-labels", help="Train, and take changed labels and classes as right.")
    ] = False,
    revision: Revision = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Retrain if anything has changed, as a Prefect flow, and promote the result if it is better.

    Exits with 0 after any decision, a rejection too.
    """
    from meshrun.config.overrides import as_mapping
    from meshrun.retraining import starting
    from meshrun.services.deployments import has_flow
    from meshrun.services.flows import run_flow

    workspace = Workspace.find()
    given: dict[str, Any] = {"experiment": experiment, "overrides": as_mapping(overrides)}
    given |= {"force": force, "accept_labels": accept_labels}
    given |= {"revision": revision} if revision else {}
    if has_flow(workspace, "retrain"):
        result = run_flow(workspace, "retrain", given)
    else:
        log.warning(
            "prefect.yaml has no flow `retrain`, so this runs without Prefect. To get it, copy its "
            "entry, flows/ and tasks/ from a new `meshrun init`."
        )
        result = starting.retrain(**given)
    show_decision(result, as_json)


def show_decision(result: Mapping[str, Any], as_json: bool) -> None:
    from meshrun.reports import decision

    parts = [f"\n{decision.headline(result)}.", decision.as_text(result)]
    if result["run_dir"]:
        parts.append(describe_links(result))
    show(result, "\n\n".join(parts), as_json=as_json)


def rollback(experiment: Experiment, as_json: Json = False) -> None:
    """Make the champion before this one the champion again."""
    from meshrun.retraining.rollback import rollback

    result = rollback(experiment)
    data = ", or its change to the data is undone or much data is added" * (
        "data" in result["barred"]
    )
    recipe = f"parameters{', tokenizer' * ('tokenizer' in result['barred'])} or code"
    text = (
        "Version {champion_version} is the champion of {experiment} again, in place of version "
        "{rolled_back_version}.\n".format_map(result)
        + f"Nothing is promoted until that version's {recipe} are changed{data}."
    )
    show(result, text, as_json=as_json)


def schedule_lines(served: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, times in served["next_runs"].items():
        when = served["schedules"].get(name)
        lines.append(f"Schedule     {name}: {when}" if when else f"Schedule     {name}")
        lines.append(f"  next       {', '.join(time.replace('T', ' ') for time in times)}")
    return lines


def worker(
    revision: Revision = None,
    systemd: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Do not start: write a unit into DIR, such as ~/.config/systemd/user.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Serve the deployments and their schedules to a team's Prefect server, from this machine."""
    from meshrun.services import worker as service
    from meshrun.services.systemd import write_unit

    workspace = Workspace.find()
    if systemd:
        service.check(workspace)
        unit = write_unit(workspace, systemd, revision)
        steps = "".join(f"\n  {shlex.join(command)}" for command in unit["commands"])
        text = (
            f"Wrote {unit['unit']}.\nIts settings and passwords are in {unit['environment']}, "
            f"which only you can read: {', '.join(unit['variables'])}.\n"
            f"To start or restart it, and to start it at every boot:{steps}"
        )
        show(unit, text, as_json=as_json)
        return

    def announce(served: Mapping[str, Any]) -> None:
        lines = [f"Prefect      {served['prefect_url']}", f"MLflow       {served['mlflow']}"]
        lines.append(f"Deployments  {', '.join(served['deployments'])}")
        lines += schedule_lines(served)
        show(served, "\n".join([*lines, "Ready."]), as_json=as_json)

    with suppress(KeyboardInterrupt, Terminated):
        service.serve(workspace, revision, announce)
    log.info("Stopped.")
