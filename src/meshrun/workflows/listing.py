"""`meshrun runs`: each run's state, settings, figures and size."""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, unknown
from meshrun.formats.comparable import BITS, lower_is_better
from meshrun.formats.text_task import CLASSIFICATION
from meshrun.runs import sizes as sizing
from meshrun.runs.finding import is_run, run_folders
from meshrun.runs.sizes import folder_size, size_of
from meshrun.runs.summaries import RunSummary, summaries, summarise

Row = dict[str, Any]
_MANY = 200  # runs
# The second says nothing more where the first differs.
_IMPLIED = [("batch_size", "batch_size_per_device"), ("devices", "batch_size_per_device")]
_IMPLIED += [("devices", "mesh.data"), ("dataset", "data_fingerprint")]


def list_runs(
    experiment: str | None = None, *, sort: str | None = None, workspace: Workspace | None = None
) -> list[Row]:
    """Returns what `meshrun runs --json` prints: the newest first, or the best by `sort`."""
    workspace = workspace or Workspace.find()
    folders = run_folders(workspace)
    with ThreadPoolExecutor(1) as pool:
        measuring = pool.submit(_measured_apart, folders)
        runs = summaries(workspace, folders)[::-1]
    if experiment is not None:
        known = {run.experiment for run in runs if run.experiment}
        if not (runs := [run for run in runs if run.experiment == experiment]):
            _check_known(experiment, known, workspace)
    by_experiment = defaultdict(list)
    for run in runs:
        if run.record and run.record.data:
            by_experiment[run.experiment].append(run)
    settings = {path: each for group in by_experiment.values() for path, each in _differing(group)}
    sizes = measuring.result()
    rows = [_row(run, settings.get(run.path, {}), sizes) for run in runs]
    return _sorted(rows, sort) if sort and rows else rows


def find_run(reference: str | Path, *, workspace: Workspace | None = None) -> Row:
    """The run that a reference stands for, with the fields of `list_runs` but no `settings`.

    If only MLflow has it, its `run_dir` is None.
    """
    from meshrun.runs.references import resolve
    from meshrun.tracking.store import Store

    workspace = workspace or Workspace.find()
    path, run_id = resolve(reference, workspace)
    if path:
        return _row(summarise(path), {})
    with Store(workspace).asked_for(str(run_id)) as client:
        run = client.get_run(str(run_id))
        experiment, tags = client.get_experiment(run.info.experiment_id).name, run.data.tags
    return {
        "run_dir": None,
        "mlflow_run_id": run_id,
        "name": run.info.run_name,
        "experiment": experiment,
        "status": run.info.status,
        "reason": tags.get("reason"),
        "pruned": tags.get("trial") == "pruned",
        "created": run.info.start_time / 1000,
        "study": None if "data_fingerprint" in tags else tags.get("kind"),
        "objective": run.data.params.get("objective", CLASSIFICATION)
        if "data_fingerprint" in tags
        else None,
        "parent": None,
        "settings": {},
        "metrics": run.data.metrics,
        "bytes": 0,
    }


def _row(run: RunSummary, settings: Mapping[str, Any], sizes: Mapping[Path, int] = {}) -> Row:
    record = run.record
    return {
        "run_dir": str(run.path),
        "mlflow_run_id": run.run_id,
        "name": record.name if record else run.path.name,
        "experiment": run.experiment,
        "status": run.status,
        "reason": run.reason,
        "pruned": run.pruned,
        "created": record.created if record else None,
        "study": run.kind_of_study,
        "objective": record.experiment.get("objective", CLASSIFICATION)
        if record and record.data
        else None,
        "parent": run.study and str(run.study),
        "settings": settings,
        "metrics": run.metrics,
        "bytes": _bytes(run, sizes),
    }


def _measured_apart(folders: Collection[Path]) -> dict[Path, int]:
    """Walking many folders takes as long as reading their runs, so another process does it."""
    if len(folders) < _MANY:
        return {}
    command, names = [sys.executable, "-IS", sizing.__file__], b"\0".join(map(bytes, folders))
    done = subprocess.run(command, input=names, capture_output=True, check=True)
    return dict(zip(folders, map(int, done.stdout.split()), strict=True))


def _bytes(run: RunSummary, known: Mapping[Path, int]) -> int:
    """A study's are without its runs', so that the sizes add up."""
    if run.is_study:
        return size_of(path for path in run.path.glob("*") if not is_run(path))
    return known.get(run.path) or folder_size(run.path)


def _check_known(experiment: str, known: set[str], workspace: Workspace) -> None:
    from meshrun.config.params import Params

    if experiment not in (known := known | set(Params.read(workspace).experiments)):
        raise InputError(unknown("experiment", experiment, known))


def _differing(runs: Sequence[RunSummary]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each run's values of the dotted keys in which these runs differ."""
    whole = [_settings(run) for run in runs]
    keys = set(_varying(whole))  # flattening them all would take as long as reading them
    flat = [dict(_flat({k: v for k, v in each.items() if k in keys})) for each in whole]
    differ = _varying(flat)
    implied = {second for first, second in _IMPLIED if first in differ}
    for run, each in zip(runs, flat, strict=True):
        yield run.path, {n: each[n] for n in differ if n in each and n not in implied}


def _varying(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def _settings(run: RunSummary) -> dict[str, Any]:
    assert run.record
    data = {"data_fingerprint": str(run.record.data.fingerprint)[:8]} if run.record.data else {}
    return run.record.experiment | data


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _sorted(rows: list[Row], metric: str) -> list[Row]:
    """The best first, and runs without it last."""
    known = {"bytes", *(name for row in rows for name in row["metrics"])}
    known |= {"validation_loss", "validation_accuracy", "test_accuracy", "test_loss"}
    known |= {BITS, "test_perplexity", "test_bits_per_byte"}
    if metric not in known:
        raise InputError(f"--sort: {unknown('metric', metric, known)}")
    sign = 1 if lower_is_better(metric) else -1

    def rank(row: Row) -> tuple[bool, float]:
        value = row["bytes"] if metric == "bytes" else row["metrics"].get(metric)
        return value is None, sign * (value or 0)

    return sorted(rows, key=rank)
