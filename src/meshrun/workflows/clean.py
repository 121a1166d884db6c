"""`meshrun clean`: show what takes the disk, and free what the user chooses."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, MeshrunError
from meshrun.runs import caches as cache_folders
from meshrun.runs import removal
from meshrun.runs.cleanup import sync
from meshrun.runs.contents import own_checkpoints
from meshrun.runs.finding import is_run
from meshrun.runs.locking import claim
from meshrun.runs.references import resolve
from meshrun.runs.removal_plan import BUSY, HOLDS_A_RUN, UNFINISHED, Item, RemovalPlan, has_ended
from meshrun.runs.sizes import freed_by, size_of
from meshrun.runs.summaries import RunSummary, is_running, summarise
from meshrun.tracking.registry import Registry
from meshrun.tracking.store import Store


class _KeptError(Exception):
    """Something has changed since the plan was made. The message says why the item stays."""


def clean(
    runs: str | Path | Iterable[str | Path] = (),
    *,
    keep: int | None = None,
    checkpoints: bool = False,
    caches: bool = False,
    yes: bool = False,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """Returns what `meshrun clean --json` prints. Without `yes`, nothing is changed.

    It chooses `runs`, and all but the newest `keep` of each experiment. With `checkpoints`, only
    their checkpoints go; or if there is no such choice, those of every finished run.
    """
    if keep is not None and (not isinstance(keep, int) or keep < 0):
        raise InputError(f"--keep: should be a number of runs, 0 or more; got {keep!r}.")
    workspace = workspace or Workspace.find()
    references = [runs] if isinstance(runs, str | Path) else list(runs)
    named = [resolve(r, workspace) for r in references if not removal.is_half_removed(r, workspace)]
    chooses = bool(references) or keep is not None
    plan = RemovalPlan(Store(workspace), named, keep)
    try:
        plan.add_leftovers()
        if checkpoints:
            plan.add_checkpoints(plan.chosen if chooses else plan.present)
        else:
            plan.add_runs()
    except MeshrunError as error:
        if yes:
            raise type(error)(f"nothing was removed: {error}") from None
        plan.items, plan.kept, plan.notes = [], {}, [f"No run can be removed now: {error}"]
    if caches:
        plan.add_caches()
    before = {
        "usage": _usage(workspace, plan.present),
        "chosen": [
            {"kind": item.kind, "path": item.path, "bytes": freed_by(item.files)}
            for item in plan.items
        ],
        "chosen_bytes": freed_by(path for item in plan.items for path in item.files),
    }
    removed, freed = _carry_out(plan) if yes else ([], 0)
    kept = [{"path": path, "reason": reason} for path, reason in plan.kept.items()]
    return {"removed": removed, "freed_bytes": freed, **before, "kept": kept, "notes": plan.notes}


def _usage(workspace: Workspace, present: Sequence[RunSummary]) -> dict[str, int]:
    """The bytes of each kind. `*` also leads through a folder that is a link to another disk."""

    def of(*patterns: str) -> int:
        return size_of(path for pattern in patterns for path in workspace.home.glob(pattern))

    checkpoints = size_of(run.folder.checkpoints for run in present)
    return {
        "runs": size_of(run.path for run in present if not run.study) - checkpoints,
        "checkpoints": checkpoints,
        "mlflow_models": (models := of("mlartifacts/*/models")),
        "mlflow_other": of("mlartifacts/*", "mlflow.db") - models,
        "caches": size_of(cache_folders.caches(workspace)),
        "data": of("data/datasets/*", "data/experiments/*", ".dvc/cache/*"),
    }


def _carry_out(plan: RemovalPlan) -> tuple[list[str], int]:
    removed = []
    with removal.removing(plan.store.workspace):
        freed = removal.finish_interrupted(plan.store)
        for item in (item for item in plan.items if item.kind != "leftovers"):
            try:
                freed += _remove(item, plan)
            except _KeptError as reason:
                plan.kept[item.path] = str(reason)
            else:
                removed.append(item.path)
    return removed, freed


def _remove(item: Item, plan: RemovalPlan) -> int:
    store = plan.store
    if item.kind == "cache":
        if cache_folders.in_use(store.workspace):
            raise _KeptError(BUSY)
        return removal.discard(Path(item.path))
    run_id = item.run.run_id if item.run else item.model_of
    if run_id and store.exists and Registry(store, "").is_registered(run_id):
        raise _KeptError("its model has just been registered")
    if not item.run:
        return removal.remove_run(store, None, item.model_of)
    with _claimed(item.run, store.workspace) as run:
        if item.kind == "checkpoints":
            if not has_ended(run):
                raise _KeptError(UNFINISHED)
            freed = sum(map(removal.discard, own_checkpoints(run)))
            with suppress(OSError):  # the user's files keep it
                run.folder.checkpoints.rmdir()
            return freed
        if any(each.study == run.path and is_run(each.path) for each in plan.present):
            raise _KeptError(HOLDS_A_RUN)
        return removal.remove_run(store, run, item.model_of)


@contextmanager
def _claimed(run: RunSummary, workspace: Workspace) -> Iterator[RunSummary]:
    """The run as it is now, locked."""
    if not is_run(run.path):
        raise _KeptError("another command has removed it")
    if run.study and is_running(run.study):
        raise _KeptError("its study is running")
    if run.run_id and not run.closed:  # or MLflow would show it as running for ever
        sync(workspace, [run.path], again=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(claim(run.folder))
        except InputError as error:
            raise _KeptError(str(error).rstrip(".")) from None
        yield summarise(run.path)
