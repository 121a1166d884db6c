"""Limit the disk space that old retraining runs take."""

from contextlib import suppress

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, MeshrunError
from meshrun.formats.run_folder import RunFolder
from meshrun.progress import log
from meshrun.runs import removal
from meshrun.runs.cleanup import sync
from meshrun.runs.finding import all_runs
from meshrun.runs.locking import UNREPORTED, claim
from meshrun.runs.protection import Protection
from meshrun.runs.summaries import summarise
from meshrun.tracking.delivery import Delivery
from meshrun.tracking.registry import Registry
from meshrun.tracking.store import Store
from meshrun.versioning import dvc

KIND = "retrain"  # the tag `kind` of a challenger's run


def attempts(workspace: Workspace, experiment: str) -> list[RunFolder]:
    """The folders of its challengers, the oldest first."""
    return [
        folder
        for folder, record in all_runs(workspace)
        if record.experiment_name == experiment and record.tags.get("kind") == KIND
    ]


def close_dead(workspace: Workspace, experiment: str) -> list[RunFolder]:
    """Deliver earlier attempts to MLflow. Returns those that were killed and not yet reported."""
    dead = []
    for folder in attempts(workspace, experiment):
        if folder.result.exists() and Delivery(Store(workspace), folder).complete:
            continue
        try:
            sync(workspace, [folder.path], again=False)
        except MeshrunError as error:
            log.warning("%s", error)
        with suppress(FileNotFoundError):
            (folder.path / UNREPORTED).unlink()
            dead.append(folder)
    return dead


def prune(workspace: Workspace, registry: Registry, keep: int) -> None:
    """Remove all but the newest `keep` challengers, unless they are protected.

    MLflow keeps their models, so a rejected one can still be registered.
    """
    store, removed, pushed = registry.store, 0, set()
    protection = Protection(store)
    with removal.removing(workspace):
        removal.finish_interrupted(store)
        for folder in attempts(workspace, registry.name)[:-keep]:
            run = summarise(folder.path)
            if not (run.record and run.closed) or protection.of(run, named=False):
                continue
            with suppress(InputError), claim(folder):
                if "data_pushed" in run.record.tags:
                    pushed.add(run.record.trained_on.dvc_hash)
                removal.remove_run(store, run)
                removed += 1
    if removed:
        log.info("Pruned %d old run folder%s.", removed, "s" * (removed > 1))
    if pushed:
        used = {record.data.dvc_hash for _, record in all_runs(workspace) if record.data}
        dvc.drop(workspace, pushed - used)
