"""What `meshrun clean` is to remove, and what it keeps back. Planning changes nothing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from meshrun.errors import InputError
from meshrun.runs import caches
from meshrun.runs.contents import own_checkpoints, own_files
from meshrun.runs.protection import Protection
from meshrun.runs.references import Found
from meshrun.runs.removal import leftovers
from meshrun.runs.resuming import is_finished
from meshrun.runs.summaries import RunSummary, summaries
from meshrun.tracking.model_copies import model_copies
from meshrun.tracking.store import Store

BUSY = "another command is running in this workspace"
HOLDS_A_RUN = "it holds a run that is kept"
UNFINISHED = "the run has not finished, and --resume needs them"


class Item(NamedTuple):
    kind: Literal["run", "model", "checkpoints", "cache", "leftovers"]
    path: str
    files: Sequence[Path]
    run: RunSummary | None = None
    model_of: str | None = None  # the run in MLflow whose model's copy goes too


class RemovalPlan:
    def __init__(self, store: Store, named: Sequence[Found], keep: int | None) -> None:
        """It chooses the `named` runs, and all but the newest `keep` of each experiment."""
        self.store, self.protection = store, Protection(store)
        self.present = summaries(store.workspace)
        self.named = self._with_children(self._own(each.path for each in named if each.path))
        self._only_in_mlflow = dict.fromkeys(str(each.run_id) for each in named if not each.path)
        chosen = self.named | self._with_children(self._older(keep) if keep is not None else set())
        self.chosen = [run for run in self.present if run.path in chosen]
        self.items: list[Item] = []
        self.kept: dict[str, str] = {}  # why, by path
        self.notes: list[str] = []

    def _own(self, paths: Iterable[Path]) -> set[Path]:
        real, found = {run.path.resolve(): run.path for run in self.present}, set()
        for path in paths:
            if path.is_symlink():
                raise InputError(f"{path} is a symbolic link, and `meshrun clean` follows none.")
            if path.resolve() not in real:  # this workspace's registry says nothing about it
                raise InputError(f"{path} is no run of this workspace. Clean it from its own.")
            found.add(real[path.resolve()])
        return found

    def _older(self, keep: int) -> set[Path]:
        """Each kind of study is counted apart, so a `verify` does not push a trained model out."""
        groups = defaultdict(list)
        for run in reversed(self.present):
            if not run.study:
                groups[run.experiment, run.kind_of_study].append(run.path)
        return {path for paths in groups.values() for path in paths[keep:]}

    def _with_children(self, paths: set[Path]) -> set[Path]:
        return paths | {run.path for run in self.present if run.study in paths}

    def add_leftovers(self) -> None:
        if files := leftovers(self.store):
            self.items.append(Item("leftovers", "of an interrupted removal", files))

    def add_runs(self) -> None:
        store, going, children = self.store, dict[Path, RunSummary](), defaultdict(set)
        for run in self.present:
            children[run.study].add(run.path)
        sweeps = (run for run in self.present if run.kind_of_study == "sweep")
        open_sweeps = {run.path for run in sweeps if run.status != "FINISHED"}
        open_sweeps -= {run.path for run in self.chosen}
        for run in sorted(self.chosen, key=lambda run: run.path in children):  # studies last
            reason = self.protection.of(run, named=run.path in self.named)
            if run.study in open_sweeps:
                reason = reason or "its sweep has not ended, and needs it to go on"
            if reason or not going.keys() >= children.get(run.path, set()):
                self.kept[str(run.path)] = reason or HOLDS_A_RUN
            else:
                going[run.path] = run
        staying = {run.run_id for run in self.present if run.path not in going}  # as a copy may
        for path, run in going.items():
            model_of = None if run.run_id in staying or store.is_server else run.run_id
            files = [*own_files(run), *model_copies(store, model_of).values()]
            self.items.append(Item("run", str(path), files, run, model_of))
        if going:
            self.notes.append(
                f"Nothing is deleted from MLflow at {store.name}: it keeps these runs' models."
                if store.is_server
                else "A run's model goes from MLflow too. Its settings, metrics and pictures stay."
            )
        trained = [run for run in self.present if run.has_model]
        left = {run.experiment for run in trained if run.path not in going}
        if emptied := sorted({str(run.experiment) for run in trained} - left):
            self.notes.append(f"That leaves no run with a model of {', '.join(emptied)}.")
        for run_id in self._only_in_mlflow:
            self._add_model(run_id)

    def _add_model(self, run_id: str) -> None:
        store, uri = self.store, f"runs:/{run_id}/model"
        with store.asked_for(run_id) as client:
            running = client.get_run(run_id).info.status == "RUNNING"
        if reason := "it is running" if running else self.protection.of_model(None, run_id):
            self.kept[uri] = reason
        elif store.is_server:
            self.kept[uri] = f"only MLflow at {store.name} has it, where nothing is deleted"
        elif files := [path for path in model_copies(store, run_id).values() if path.exists()]:
            self.items.append(Item("model", uri, files, model_of=run_id))
        else:
            self.notes.append(f"The run {run_id} has no folder and no model left to remove.")

    def add_checkpoints(self, runs: Iterable[RunSummary]) -> None:
        for run in runs:
            files, folder = own_checkpoints(run), run.folder.checkpoints
            if not (files or (folder.is_dir() and not any(folder.iterdir()))):
                continue
            reason = self.protection.of(run, named=run.path in self.named)
            if reason or not has_ended(run):
                self.kept[str(folder)] = reason or UNFINISHED
            else:
                self.items.append(Item("checkpoints", str(folder), files, run))
        if any(item.kind == "checkpoints" for item in self.items):
            self.notes.append(
                "Without checkpoints, a run loses its optimizer's state, so --resume cannot train "
                "it further.\nIts model and results stay, and `init_from` can start from it."
            )

    def add_caches(self) -> None:
        workspace = self.store.workspace
        paths = caches.caches(workspace)
        if caches.in_use(workspace):
            self.kept |= dict.fromkeys(map(str, paths), BUSY)
        elif paths:
            self.items += [Item("cache", str(path), [path]) for path in paths]
            self.notes.append("What a cache held is computed or downloaded again when needed.")


def has_ended(run: RunSummary) -> bool:
    """A run that `stop_at_step` has cut short is FINISHED too."""
    if not (run.record and run.status == "FINISHED"):
        return False
    return not run.record.experiment.get("stop_at_step") or is_finished(run.folder)
