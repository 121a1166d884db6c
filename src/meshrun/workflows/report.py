"""`meshrun report`: find the chosen runs, and write their page."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from meshrun.cache_files import read_cached_json
from meshrun.config.params import Params
from meshrun.config.workspace import Workspace
from meshrun.errors import InputError
from meshrun.formats.document import FORMAT
from meshrun.formats.events import Status
from meshrun.formats.run_folder import RunFolder
from meshrun.progress import log
from meshrun.runs.finding import all_runs, is_run
from meshrun.runs.references import resolve_record
from meshrun.tracking.failures import NotFoundError
from meshrun.tracking.store import Store

MOST_RUNS, _NEWEST = 1000, 10
Digest = Mapping[str, Any]


def report(
    runs: str | Path | Iterable[str | Path] = (),
    out: str | Path = "report.html",
    *,
    csv: str | Path | None = None,
    target: float | None = None,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """Each of `runs` is a reference to a run or a study, or an experiment's name."""
    chosen = [str(runs)] if isinstance(runs, str | Path) else list(map(str, runs))
    if target is not None and not 0 < target <= 1:
        raise InputError(f"--target: should be a share, such as 0.99; got {target}.")
    for flag, path, endings in [("out", out, (".html", ".htm")), ("csv", csv, (".csv",))]:
        if path is not None and (Path(path).suffix.lower() not in endings or Path(path).is_dir()):
            raise InputError(f"--{flag} {path}: name a file that ends with {endings[0]}.")
    if len(chosen) > MOST_RUNS:
        raise InputError(f"that is {len(chosen):,} runs, and the limit is {MOST_RUNS:,}.")
    digests, absent = {}, {}
    choices: list[str | None] = [*chosen] if chosen else [None]
    for found in (each for choice in choices for each in _find(choice, workspace)):
        if isinstance(found, tuple):
            absent[found[0]] = found[1]
            log.warning("%s has no result: %s", *found)
        else:
            digests[found["record"]["id"]] = found
        if len(digests) > MOST_RUNS:
            raise InputError(f"that is more than the limit of {MOST_RUNS:,} runs.")
    if not digests:
        raise InputError("there is no finished run to report on. Name a run's folder, or train.")
    from meshrun.reports.page import write_report

    return write_report(
        list(digests.values()), absent, Path(out), Path(csv) if csv else None, target
    )


def _find(choice: str | None, workspace: Workspace | None) -> Iterator[Digest | tuple[str, str]]:
    """A digest for each run; or its name, and why it has none."""
    if not (choice and is_run(path := Path(choice))):
        workspace = workspace or Workspace.find()
        if choice is None or _is_experiment(choice, workspace):
            yield from map(_of_folder, _newest(workspace, choice))
            return
        found = resolve_record(choice, workspace, also="an experiment of params.yaml")
        if not found.path:
            yield from _from_mlflow(Store(workspace), str(found.run_id))
            return
        path = found.path
    children = sorted(file.parent for file in path.glob("*/run.json"))
    yield from map(_of_folder, map(RunFolder, children or [path]))


def _is_experiment(choice: str, workspace: Workspace) -> bool:
    return workspace.params.exists() and choice in Params.read(workspace).experiments


def _newest(workspace: Workspace, experiment: str | None) -> list[RunFolder]:
    return [
        folder
        for folder, record in all_runs(workspace)
        if experiment in (None, record.experiment_name) and folder.predictions.exists()
    ][-_NEWEST:]


def _of_folder(folder: RunFolder) -> Digest | tuple[str, str]:
    from meshrun.reports.digest import read_digest

    try:
        return read_digest(folder)
    except InputError as error:
        status = folder.events.last(Status)
        return folder.read_record().name, (status and status.reason) or str(error)


def _from_mlflow(store: Store, run_id: str) -> Iterator[Digest | tuple[str, str]]:
    with store.client(f"cannot give the run {run_id}") as client:
        run = client.get_run(run_id)
        children = client.search_runs(
            [run.info.experiment_id],
            f"tags.mlflow.parentRunId = '{run_id}'",
            order_by=["attributes.start_time ASC"],
        )
    for each in children or [run]:
        with tempfile.TemporaryDirectory(prefix="meshrun-") as scratch:
            try:
                file = store.download(f"runs:/{each.info.run_id}/digest.json", Path(scratch))
            except NotFoundError:
                reason = "MLflow has no digest.json of it. If it finished, name its run folder."
                yield each.info.run_name, each.data.tags.get("reason", reason)
            else:
                reason = "MLflow's digest.json of it is damaged, or newer. Name its run folder."
                yield read_cached_json(file, FORMAT) or (each.info.run_name, reason)
