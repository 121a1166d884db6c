"""A trained model, from a run folder or from MLflow."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from meshrun.config.workspace import Workspace
from meshrun.engines import ENGINES
from meshrun.errors import InputError, unknown
from meshrun.launch.environment import find_python
from meshrun.planning.detection import detect_hardware
from meshrun.privacy import redact
from meshrun.progress import log
from meshrun.runs import references
from meshrun.runs.finding import is_run
from meshrun.runs.runner import ModelFiles, Runner
from meshrun.runs.summaries import RunSummary, summarise
from meshrun.tracking.store import Store
from meshrun.tracking.translation import model_card


@dataclass(frozen=True)
class SavedModel(ModelFiles):
    # Of the run that trained it, as far as that is known here.
    run_name: str | None = None
    mlflow_run_id: str | None = None
    run_dir: Path | None = None

    def runner(self, engine: str | None, python: str | None, accelerator: str = "auto") -> Runner:
        """By default on the engine that trained it, or if that is missing, on any other."""
        if engine and engine not in ENGINES:
            raise InputError(f"--engine: {unknown('engine', engine, ENGINES)}")
        hardware = detect_hardware(python)
        preferred = sorted(ENGINES, key=lambda name: name != self.card.get("engine"))
        installed = [name for name in preferred if not hardware.engines[name].missing]
        engine = engine or (installed or preferred)[0]
        accelerator = hardware.choose(engine, accelerator)
        devices = hardware.of_kind(accelerator)
        count = (not ENGINES[engine].spreads_over_cores and devices[0].cores) or len(devices)
        return Runner(self, engine, find_python(python, Path.cwd()), accelerator, count)


@contextmanager
def open_saved_model(
    reference: str | Path, workspace: Workspace | None, *, base: Path | None = None
) -> Iterator[SavedModel]:
    """`reference` is a run reference, or a copy of an MLflow model.

    A relative folder is taken from `base`, by default the current folder.
    """
    with suppress(InputError):
        workspace = workspace or Workspace.find()
    temporary = workspace.scratch() if workspace else tempfile.TemporaryDirectory(prefix="meshrun-")
    with temporary as name:
        scratch = Path(name)
        workspace = workspace or Workspace(scratch)
        text = uri = str(reference)
        path, source = references.existing_folder(reference, workspace, base), None
        if not (path or references.is_model_uri(text)):
            path, run_id = references.resolve(reference, workspace, base)
            uri = f"runs:/{run_id}/model"
        if not path:
            path = (source := Store(workspace)).download(uri, scratch / "model")
            # A URI may name the folder above the model's.
            path = next((each.parent for each in path.glob("*/MLmodel")), path)
        if is_run(path):
            yield _of_run(summarise(path), workspace, scratch)
        elif references.is_logged_model(path):
            yield _of_logged_model(path, text, source, workspace, scratch)
        else:
            raise InputError(
                f"{redact(text)} is neither a run folder nor an MLflow model, such as "
                "runs:/RUN_ID/model or models:/NAME/1."
            )


def _of_run(run: RunSummary, workspace: Workspace, scratch: Path) -> SavedModel:
    folder = run.folder
    if not folder.model.is_file():
        remedy = " Name one of the runs in it." * run.is_study
        raise InputError(f"{run.path} has no model: it is no training run that finished.{remedy}")
    if run.status == "FAILED":
        log.warning("%s failed after it saved its model: %s", run.path, run.reason)
    record, code = folder.read_record(), folder.code if folder.code.is_dir() else None
    origin = record.name, run.run_id, run.path
    return SavedModel(folder.model, code, model_card(record), workspace, scratch, *origin)


def _of_logged_model(
    path: Path, name: str, source: Store | None, workspace: Workspace, scratch: Path
) -> SavedModel:
    """`source` is the store that it was downloaded from."""
    from meshrun.tracking.model import read_model

    file, code, card = read_model(path, redact(name))
    run_id = references.run_of_logged_model(path)
    folder = references.folder_of(run_id, workspace) if run_id else None
    record = summarise(folder).record if folder else None
    run_name = record.name if record else None
    if run_id and source and not run_name:
        with suppress(InputError), source.client() as client:  # a model may outlive its run
            run_name = client.get_run(run_id).info.run_name
    origin = run_name, run_id, folder
    return SavedModel(file, code if code.is_dir() else None, card, workspace, scratch, *origin)
