"""What a run reference stands for: a folder, an MLflow id or its prefix, a model URI, `latest`, or
`best:EXPERIMENT`. Every command and key that takes a run resolves it here."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, MeshrunError, unknown
from meshrun.formats.comparable import (
    IN_THE_LOSS,
    LOSS,
    common_measure,
    lower_is_better,
    targets_of,
)
from meshrun.formats.record import Record
from meshrun.formats.run_folder import MODEL_FILES
from meshrun.privacy import redact
from meshrun.progress import log
from meshrun.runs.finding import is_run
from meshrun.runs.summaries import RunSummary, run_ids, summaries, summarise
from meshrun.tracking import lookup
from meshrun.tracking.store import Store

_ID = re.compile(r"([0-9a-f]{1,32})|runs:/([0-9a-f]{1,32})/?", re.IGNORECASE)
_MOST_MATCHES = 20


class Found(NamedTuple):
    """At least one of the two is known."""

    path: Path | None  # None if only MLflow has the run
    run_id: str | None  # None if MLflow has not received it


class AmbiguousError(InputError):
    def __init__(self, message: str, matches: Sequence[Found] = ()) -> None:
        super().__init__(message)
        self.matches = matches


def resolve(
    reference: str | Path,
    workspace: Workspace,
    base: Path | None = None,
    *,
    also: str | None = None,
    quiet: bool = False,
) -> Found:
    """A relative folder is taken from `base`, by default the current folder.

    `also` is what else the caller takes, for the error. Unless `quiet`, a choice is logged.
    """
    text = str(reference)
    if path := existing_folder(reference, workspace, base):
        if is_run(path):
            return Found(path, summarise(path).run_id)
        return _with_id(run_of_logged_model(path), text, workspace)
    if is_model_uri(text):
        return _with_id(lookup.run_of_model(Store(workspace), text), text, workspace)
    if text == "latest":
        newest = _latest(_with_models(workspace, text, None))
        found, why = Found(newest.path, newest.run_id), ""
    elif text.startswith("best:"):
        found, why = _best(_with_models(workspace, text, text.removeprefix("best:")))
    elif (digits := _ID.fullmatch(text)) and (
        matched := _by_prefix((digits[1] or digits[2]).lower(), workspace)
    ):
        found, why = matched, ""
    else:
        raise InputError(_no_such_run(text, workspace, also))
    if not quiet and text != found.run_id:
        log.info("%s is %s%s.", text, found.path or f"the run {found.run_id} in MLflow", why)
    return found


def resolve_record(
    reference: str | Path, workspace: Workspace, *, also: str | None = None
) -> Found:
    """For a command that needs no model. Given a whole id, it reads MLflow's copy of the run."""
    if found := re.fullmatch(r"(?:runs:/)?([0-9a-f]{32})(?:/model|/)?", str(reference)):
        return Found(existing_folder(reference, workspace, None), found[1])
    return resolve(reference, workspace, also=also)


def resolve_folder(reference: str | Path, workspace: Workspace) -> Path:
    if not (path := resolve(reference, workspace).path):
        raise InputError(f"{redact(str(reference))} has no run folder in this workspace.")
    return path


def existing_folder(reference: str | Path, workspace: Workspace, base: Path | None) -> Path | None:
    """The folder of a run, or of a copy of an MLflow model, that `reference` is the path of."""
    relative = os.path.expanduser(reference)  # noqa: PTH111 - it leaves an unknown ~user alone
    for start in (base or Path.cwd(), workspace.home, workspace.runs) if relative else ():
        path = (start / relative).absolute()
        if path.name in MODEL_FILES and is_run(path.parent):
            return path.parent
        if is_run(path) or is_logged_model(path):
            return path
    return None


def is_model_uri(text: str) -> bool:
    return ":/" in text and not _ID.fullmatch(text)


def is_logged_model(path: Path) -> bool:
    return any(map(os.path.isfile, (path / "MLmodel", path / "data" / "model.keras")))


def run_of_logged_model(path: Path) -> str | None:
    with suppress(OSError):
        card = (path / "MLmodel").read_text(errors="replace")
        if found := re.search(r"^run_id: '?([0-9a-f]{32})'?$", card, re.MULTILINE):
            return found[1]
    return None


def folder_of(run_id: str, workspace: Workspace) -> Path | None:
    return run_ids(workspace).get(run_id)


def _with_id(run_id: str | None, text: str, workspace: Workspace) -> Found:
    if not run_id:
        raise InputError(f"the model {redact(text)} does not say which run trained it.")
    return Found(folder_of(run_id, workspace), run_id)


def _by_prefix(prefix: str, workspace: Workspace) -> Found | None:
    here = {each: path for each, path in run_ids(workspace).items() if each.startswith(prefix)}
    if len(prefix) == 32:  # if it has no folder, the caller asks the store
        return Found(here.get(prefix), prefix)
    names = {run_id: str(path) for run_id, path in here.items()}
    if (store := Store(workspace)).exists:
        try:
            stored = lookup.runs_starting_with(store, prefix)
        except MeshrunError as error:
            if not here:
                raise
            log.warning("%s was looked up only among the run folders: %s", prefix, error)
        else:
            names = {each: f"{name}, only in MLflow" for each, name in stored.items()} | names
    matches = [Found(here.get(run_id), run_id) for run_id in sorted(names)]
    if len(matches) > 1:
        lines = [f"\n  {run_id}  {names[run_id]}" for run_id in sorted(names)]
        more = f"\n  and {len(lines) - _MOST_MATCHES:,} more" * (len(lines) > _MOST_MATCHES)
        listing = "".join(lines[:_MOST_MATCHES]) + more
        message = f"{prefix} is ambiguous. Give more of the id. It matches these runs:{listing}"
        raise AmbiguousError(message, matches)
    return matches[0] if matches else None


def _with_models(workspace: Workspace, text: str, experiment: str | None) -> list[RunSummary]:
    """The runs that finished with a model, the oldest first. There is at least one."""
    runs = summaries(workspace)
    if not runs and not workspace.params.exists():
        Workspace.find()  # outside a workspace, this says so
    known = {run.experiment for run in runs if run.experiment}
    if experiment == "":
        raise InputError("name an experiment after best:, as in best:mnist.")
    if known and experiment is not None and experiment not in known:
        raise InputError(
            f"{text}: among the runs, that is an {unknown('experiment', experiment, known)}"
        )
    chosen = [run for run in runs if experiment in (None, run.experiment) and run.has_model]
    if not chosen:
        which = f"run of {experiment}" if experiment else "run"
        raise InputError(f"{text}: no {which} in {workspace.runs} has finished with a model.")
    return chosen


def _latest(runs: list[RunSummary]) -> RunSummary:
    """Of a sweep's trials it is the winner, which alone has a result."""
    tested = (run for run in reversed(runs) if run.folder.result.exists())
    return next((run for run in tested if run.study and run.study == runs[-1].study), runs[-1])


def _best(runs: list[RunSummary]) -> tuple[Found, str]:
    """Ranked as a run ranks its validations, among those that are comparable with the newest."""

    def data_of(run: RunSummary) -> str | None:
        return run.record.data.fingerprint if run.record and run.record.data else None

    def rank(run: RunSummary) -> tuple[float, float]:
        sign = 1 if lower_is_better(monitor) else -1
        return sign * run.metrics.get(monitor, sign * math.inf), run.metrics.get(LOSS, math.inf)

    same_data = [run for run in runs if data_of(run) == data_of(runs[-1])]
    rivals = [run for run in same_data if _is_comparable(run.record, runs[-1].record)]
    monitor = _monitor(rivals)
    best = min(rivals, key=rank)
    score = best.metrics.get(monitor, math.nan)
    why = f", with {monitor} {score:.4g}, of {len(rivals):,} run{'s' * (len(rivals) > 1)}"
    if others := len(runs) - len(same_data):
        why += f". That leaves out {others:,} on other data than the newest run's"
    if others := len(same_data) - len(rivals):
        why += (
            f". It leaves out {others:,} with another objective, tokenizer, context, packing or "
            "mask_rate than the newest run's, whose scores are not comparable"
        )
    return Found(best.path, best.run_id), why


def _is_comparable(one: Record | None, other: Record | None) -> bool:
    return bool(
        one and other and (targets_of(one) == targets_of(other) or common_measure([one, other]))
    )


def _monitor(rivals: list[RunSummary]) -> str:
    records = [run.record for run in rivals if run.record]
    monitor: str = records[-1].experiment.get("monitor") or LOSS
    if records[-1].is_language_model:  # its validation loss is never smoothed or weighted
        is_same = len(set(map(targets_of, records))) == 1
        return monitor if is_same else common_measure(records) or LOSS
    losses = {str([record.experiment.get(key) for key in IN_THE_LOSS]) for record in records}
    # The first release recorded no loss.
    if len(losses) > 1 or not all(monitor in run.metrics for run in rivals):
        return "validation_accuracy"
    return monitor


def _no_such_run(text: str, workspace: Workspace, also: str | None) -> str:
    if any(run.experiment == text for run in summaries(workspace)):
        return f"{text} is an experiment, and no run. Its best run is best:{text}."
    return (
        f"{redact(text)!r:.200} is no run folder and no MLflow run id, nor the start of one. "
        "Name one of those that `meshrun runs` lists, a model URI such as models:/NAME/1, "
        f"{f'{also}, ' if also else ''}latest, or best:EXPERIMENT."
    )
