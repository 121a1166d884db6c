"""The commands. Each imports what it needs when it runs, which keeps `--help` instant."""

import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from meshrun.cli import models, retraining, runs, studies
from meshrun.cli.options import RUN, Experiment, Json, Set
from meshrun.cli.terminal import describe_result, show, show_with_links
from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, Terminated
from meshrun.formats.result import Result
from meshrun.progress import log, parse_size
from meshrun.reports import tables

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"meshrun {version('meshrun')}")
        raise typer.Exit


@app.callback()
def meshrun(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """One experiment, any engine, any mesh, the same answer, and proof of it in MLflow."""
    if context.invoked_subcommand in ("up", "worker"):  # these may never end, so do it first
        _close_dead_runs()
    elif context.invoked_subcommand not in ("runs", "clean"):  # these change nothing unasked
        context.call_on_close(_close_dead_runs)


def _close_dead_runs() -> None:
    if not isinstance(sys.exception(), KeyboardInterrupt | Terminated):
        with suppress(InputError):  # there is no workspace here
            workspace = Workspace.find()
            if any((workspace.home / ".meshrun" / "open").glob("*")):
                from meshrun.runs.cleanup import close_open_runs

                close_open_runs(workspace, only_dead=True)


@app.command()
def init(folder: Annotated[Path, Argument(metavar="DIR")], as_json: Json = False) -> None:
    """Make a workspace, with git and DVC set up."""
    import shlex

    from meshrun.workflows.init import init

    root = init(folder).root
    commands = f"cd {shlex.quote(str(folder))} && meshrun run train-mnist"
    text = f"Made a workspace in {root}. Next:\n  {commands}"
    show({"workspace": str(root)}, text, as_json=as_json)


@app.command()
def demo(as_json: Json = False) -> None:
    """Take the first-run tour: the Prefect flow on MNIST."""
    from meshrun.cli.demo import tour

    workspace, result = tour()
    _show_result(result, as_json)
    if not as_json:
        print(f"\nNext, in {workspace.root}: `meshrun up` (or `make up`), and open that link.")


@app.command()
def hardware(
    python: Annotated[
        str | None, Option(metavar="PATH", help="Show the engines of another environment.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the devices, their memory, and which engines can use them."""
    from meshrun.planning.detection import detect_hardware

    found = detect_hardware(python)
    show(found.to_json(), str(found), as_json=as_json)


@app.command()
def prepare(
    dataset: Annotated[str, Argument(help="A name under `datasets` in params.yaml.")],
    force: Annotated[bool, Option("--force", help="Prepare it again even if it is there.")] = False,
    as_json: Json = False,
) -> None:
    """Download and preprocess a data set, and record it in DVC."""
    from meshrun.data.dataset import load_dataset
    from meshrun.versioning import datasets

    prepared = datasets.prepare(load_dataset(dataset), force=force)
    text = f"{prepared.folder} (DVC hash {prepared.dvc_hash})"
    show(prepared.to_json() | {"decoded": prepared.decoded}, text, as_json=as_json)


@app.command()
def plan(
    experiment: Experiment,
    overrides: Set = None,
    picture: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")
    ] = None,
    device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="What each device has, such as 16GB or 95GiB.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Resolve and draw an experiment's sharding plan. It needs no devices, and no data but text."""
    from meshrun.planning import detection, job, plans
    from meshrun.sharding.tiles import batch_name, sketch
    from meshrun.versioning.datasets import quick_profile

    if picture and picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--picture {picture}: end its name with .png, .svg or .pdf.")
    memory = parse_size(device_memory, "--device-memory") if device_memory else None
    loaded = job.load(experiment, overrides)
    loaded = loaded.knowing(quick_profile(loaded.dataset))
    resolved, warnings = plans.preview(loaded, detection.detect_hardware(), memory)
    batch = batch_name(bool(loaded.text), loaded.config.objective != "classification")
    if picture:
        from meshrun.reports.plan_picture import draw_plan

        draw_plan(resolved, picture, batch)
    document = resolved.to_json() | {"warnings": warnings}
    show(document, f"{resolved}\n\n{sketch(resolved, batch)}", as_json=as_json)
    for warning in warnings:
        log.warning("%s", warning)


@app.command()
def train(
    experiment: Experiment,
    overrides: Set = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder; by default a new one in runs/.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, or the newest unfinished one.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Keep the engine's trace, and where a step's time goes.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Prepare if needed, train, evaluate and log, without Prefect."""
    from meshrun.workflows.train import train

    overrides = [*(overrides or []), *["profile=true"] * profile]
    result = train(experiment, overrides, out=out, resume=resume)
    _show_result(result, as_json)


@app.command()
def join(
    experiment: Experiment,
    out: Annotated[Path, Option(metavar="DIR", help="The run folder, which all hosts share.")],
    host: Annotated[int, Option(metavar="K", help="This host's number, from 0.")],
    address: Annotated[
        str | None, Option(metavar="IP", help="Where the others reach it; by default its name.")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Be one host of a run. Run it on every host, and again to resume."""
    from meshrun.workflows.join import join

    if result := join(experiment, out, host, overrides, address=address):
        _show_result(result, as_json)
    else:
        show({"run_dir": str(out.absolute()), "host": host}, "The run has ended.", as_json=as_json)


@app.command()
def run(
    flow: Annotated[str, Argument(help="A flow in prefect.yaml, such as train-mnist.")],
    parameters: Annotated[
        list[str] | None,
        Option("--param", "-p", metavar="KEY=VALUE", help="A flow parameter, in YAML. Repeatable."),
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Run a Prefect flow, with or without `meshrun up`."""
    from meshrun.config.overrides import as_mapping
    from meshrun.services.flows import run_flow
    from meshrun.studies.regression import NotOkError

    workspace, given = Workspace.find(), as_mapping(parameters)
    if overrides:
        given["overrides"] = as_mapping(given.get("overrides")) | as_mapping(overrides)
    try:
        result = run_flow(workspace, flow, given)
    except NotOkError as error:
        result = error.result
    _show_result(result, as_json)


app.command()(runs.runs)
app.command()(runs.clean)
app.command()(studies.compare)
app.command()(studies.sweep)
app.command()(studies.verify)
app.command()(studies.regress)
app.command()(studies.tune)
app.command()(studies.report)
app.command()(retraining.retrain)
app.command()(retraining.rollback)
app.command()(retraining.worker)
app.command(cls=models.PredictCommand)(models.predict)
app.command()(models.generate)
app.command()(models.evaluate)
app.command()(models.export)
app.command()(models.restore)


@app.command()
def up(
    prefect_port: Annotated[int, Option(min=0, max=65535, help="0 takes a free port.")] = 4200,
    mlflow_port: Annotated[int, Option(min=0, max=65535, help="0 takes a free port.")] = 5000,
    as_json: Json = False,
) -> None:
    """Serve Prefect, the deployments and MLflow's UI on loopback, until Ctrl-C."""
    from meshrun.services.up import up

    with up(Workspace.find(), prefect_port, mlflow_port) as services:
        document = {
            "prefect_url": services.prefect_ui,
            "mlflow_url": services.mlflow_ui,
            "deployments": services.deployments,
            **services.timetable._asdict(),
        }
        scheduled = "".join(f"{line}\n" for line in retraining.schedule_lines(document))
        text = (
            f"Prefect      {services.prefect_ui}\n"
            f"MLflow       {services.mlflow_ui}\n"
            f"Deployments  {', '.join(services.deployments)}\n{scheduled}"
            "Ready. Ctrl-C stops everything. In another terminal, in this workspace:\n"
            f"  prefect deployment run {services.deployments[0]} --watch"
        )
        with suppress(KeyboardInterrupt, Terminated):
            show(document, text, as_json=as_json)
            services.watch()
        log.info("Stopping.")


@app.command()
def sync(
    chosen: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help=f"{RUN} By default, all of runs/.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Deliver the runs that MLflow missed, and close those whose process died."""
    from meshrun.runs.cleanup import sync
    from meshrun.runs.references import resolve_folder

    workspace = Workspace.find()
    delivered = sync(workspace, [resolve_folder(run, workspace) for run in chosen or []])
    text = "\n".join(f"Delivered {each['run_dir']}" for each in delivered)
    show({"delivered": delivered}, text or "There was nothing to deliver.", as_json=as_json)


class Stage(StrEnum):
    watch = "watch"
    prepare = "prepare"
    train = "train"
    evaluate = "evaluate"


@app.command()
def stage(name: Annotated[Stage, Argument(metavar="STAGE")], experiment: Experiment) -> None:
    """Run a stage of dvc.yaml: watch, prepare, train or evaluate. DVC calls this."""
    from meshrun.planning import job
    from meshrun.workflows import dvc_stages

    getattr(dvc_stages, name)(job.load(experiment))


def _show_result(result: Any, as_json: bool) -> None:
    keys = result.keys() if isinstance(result, dict) else set()  # a user's flow may return anything
    if {"variants", "summary", "mlflow_url"} <= keys:
        return show_with_links(result, tables.comparison(result), as_json)
    if {"decision", "champion_version", "changed"} <= keys:
        return retraining.show_decision(result, as_json)
    if {"verdict", "ratio", "table"} <= keys:
        studies.show_regression(result, as_json)
    if {"best", "trials", "table"} <= keys:
        studies.show_sweep(result, as_json)
    is_run = {"weights_sha256", "mlflow_url"} <= keys
    text = describe_result(Result.from_json(result)) if is_run else str(result)
    show(result, text, as_json=as_json)
