"""The commands that compare runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from meshrun.cli.options import RUN, Engines, Experiment, Json, Set, listed
from meshrun.cli.terminal import describe_links, show, show_with_links
from meshrun.config.workspace import Workspace
from meshrun.progress import log, parse_size
from meshrun.reports import tables

_EXIT_STATUS = {"agree": 0, "disagree": 1, "failed": 1, "inconclusive": 3}
_EXIT_STATUS |= {"ok": 0, "regression": 1}


def compare(
    experiment: Experiment,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B",
            help="Values for a key of the experiment, or variant=NAME,NAME for those that "
            "params.yaml names. Repeatable: every combination is run.",
        ),
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="Run each variant on N seeds.")] = 1,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Train variants one at a time, as a Prefect flow, and set them side by side."""
    from meshrun.config.grid import as_axes
    from meshrun.config.overrides import as_mapping
    from meshrun.services.deployments import has_flow
    from meshrun.services.flows import run_flow
    from meshrun.studies import comparison

    workspace = Workspace.find()
    given = {"vary": as_axes(vary), "seeds": seeds, "overrides": as_mapping(overrides)}
    try:
        if has_flow(workspace, "compare"):
            result = run_flow(workspace, "compare", {"experiment": experiment, **given})
        else:
            log.warning(
                "prefect.yaml has no flow `compare`, so this runs without Prefect. To get it, copy "
                "its entry, flows/compare.py and tasks/variants.py from a new `meshrun init`."
            )
            result = comparison.compare(experiment, vary, seeds=seeds, overrides=overrides)
    except comparison.NothingFinishedError as error:
        show_with_links(error.result, tables.comparison(error.result), as_json)
        raise typer.Exit(error.exit_status) from None
    show_with_links(result, tables.comparison(result), as_json)


def sweep(
    experiment: Experiment,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=LOW..HIGH",
            help="A range for a key of the experiment; or log:LOW..HIGH, or A,B. Repeatable.",
        ),
    ] = None,
    trials: Annotated[int | None, Option(metavar="N", help="How many; by default 10.")] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Of the search; by default the experiment's.")
    ] = None,
    prune: Annotated[
        bool, Option(help="End a trial that is behind the finished ones at a validation.")
    ] = True,
    resume: Annotated[
        bool,
        Option(
            "--resume", help="Go on with the newest unfinished sweep, as the same command does."
        ),
    ] = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Search settings, choose on validation, and score the best on the test split.

    Exits with 1 if no trial finished.
    """
    from meshrun.studies.sweeping import starting

    options: dict[str, Any] = {"trials": trials, "seed": seed, "prune": prune, "resume": resume}
    try:
        result = starting.sweep(experiment, vary, overrides=overrides, **options)
    except starting.NoWinnerError as error:
        result = error.result
    show_sweep(result, as_json)


def show_sweep(result: Mapping[str, Any], as_json: bool) -> NoReturn:
    """The lines for params.yaml come last."""
    *table, ending = result["table"].split("\n\n")
    show(result, "\n" + "\n\n".join([*table, describe_links(result), ending]), as_json=as_json)
    raise typer.Exit(0 if result["best"] else 1)


def verify(
    experiment: Experiment,
    engines: Engines = "",
    devices: Annotated[str, listed("N,M", " 1,2,4,8")] = "",
    plans: Annotated[str, listed("A,B", " data,2d,fsdp,tensor-parallel,accumulate,own")] = "",
    processes: Annotated[str, listed("N,M", " 1,2; with --devices or --plans, 1")] = "",
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Check that engines, device counts and plans give the same answer.

    Exits with 0 if they do, 1 if they do not, and 3 if rounding alone hides the answer.
    """
    from meshrun.studies import verification

    result = verification.verify(
        experiment,
        overrides,
        engines=_values(engines),
        devices=[int(count) if count.isdecimal() else 0 for count in _values(devices)],
        plans=_values(plans.lower()),
        processes=[int(count) if count.isdecimal() else 0 for count in _values(processes)],
    )
    show_with_links(result, tables.verification(result), as_json)
    raise typer.Exit(_EXIT_STATUS[result["verdict"]])


def regress(
    experiment: Experiment,
    baseline: Annotated[str, Option(metavar="PYTHON", help="The environment as it was.")],
    candidate: Annotated[str, Option(metavar="PYTHON", help="The environment to be judged.")],
    threshold: Annotated[
        float, Option(metavar="SHARE", help="The loss of throughput that is a regression.")
    ] = 0.05,
    budget: Annotated[float, Option(metavar="SECONDS", help="The longest time to measure.")] = 600,
    overrides: Set = None,
    candidate_overrides: Annotated[
        list[str] | None,
        Option("--candidate-set", metavar="KEY=VALUE", help="As --set, for the candidate alone."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check whether another environment trains more slowly, or to other losses.

    Exits with 0 if it does not, 1 if it does, and 3 if the time ends before that is known.
    """
    from meshrun.studies import regression

    result = regression.regress(
        experiment,
        _absolute(baseline),
        _absolute(candidate),
        overrides=overrides,
        candidate_overrides=candidate_overrides,
        threshold=threshold,
        budget=budget,
    )
    show_regression(result, as_json)


def show_regression(result: Mapping[str, Any], as_json: bool) -> NoReturn:
    show_with_links(result, result["table"], as_json)
    raise typer.Exit(_EXIT_STATUS[result["verdict"]])


def tune(
    experiment: Experiment,
    budget: Annotated[float, Option(metavar="SECONDS", help="The longest time for trials.")] = 300,
    engines: Engines = "",
    device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The most that a device may hold, such as 8GB.")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Find the fastest engine, devices and plan on this machine. The maths stays the same.

    Exits with 0 if a trial finished, 3 if the time ended before any, and 1 if none works.
    """
    from meshrun.studies.tuning import search

    memory = parse_size(device_memory, "--device-memory") if device_memory else None
    result = search.tune(
        experiment, overrides, budget=budget, engines=_values(engines), device_memory=memory
    )
    show_with_links(result, result["table"], as_json)
    if not result["best"]:
        late = any(row["status"] in ("out of time", "not tried") for row in result["variants"])
        raise typer.Exit(_EXIT_STATUS["inconclusive" if late else "failed"])


def report(
    runs: Annotated[
        list[str] | None,
        Argument(
            metavar="[RUN]...",
            help=f"{RUN} A study stands for its runs, and an experiment for its newest 10. "
            "By default, the workspace's newest 10.",
        ),
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The page.")] = Path("report.html"),
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write a table.")] = None,
    target: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="The accuracy to time classifiers to; by default the best that all reach.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page that sets runs side by side."""
    from meshrun.workflows.report import report

    result = report(runs or [], out, csv=csv, target=target)
    files = " and ".join(filter(None, [result["path"], result["csv"]]))
    show(result, f"Wrote {files}.", as_json=as_json)


def _absolute(python: str) -> str:
    """A path on the command line is relative to the current folder, not to the workspace."""
    return str(Path(python).absolute()) if python and Path(python).exists() else python


def _values(text: str) -> list[str]:
    return [word for word in map(str.strip, text.split(",")) if word]
