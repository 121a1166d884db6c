"""The stages of dvc.yaml. None of them calls DVC, which is running them."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from meshrun.config.workspace import PARAMS
from meshrun.data.dataset import Dataset
from meshrun.errors import InputError
from meshrun.files import atomic, json_sha256, write_json
from meshrun.formats.events import StepEnded
from meshrun.formats.prepared import PreparedData
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.zipped import read_npz
from meshrun.models import code
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import Job, load
from meshrun.planning.pretrained import tokenizer_digest, weights_digest
from meshrun.runs.origins import origin_of
from meshrun.runs.starting import open_run, reopen_run
from meshrun.versioning import watching
from meshrun.versioning.datasets import prepare_untracked, signature
from meshrun.workflows.train import plan_training

_METRICS = (
    "validation_accuracy",
    "validation_loss",
    "test_accuracy",
    "test_macro_f1",
    "images_per_second",
    "compile_seconds",
    "train_seconds",
)
_TEXT_METRICS = (
    *("validation_loss", "validation_bits_per_byte", "validation_accuracy"),
    *("test_loss", "test_perplexity", "test_bits_per_byte", "test_accuracy", "test_macro_f1"),
    *("tokens_per_second", "compile_seconds", "train_seconds"),
)
_MOST_POINTS = 2000  # on a curve; DVC puts every point into its page


def watch(job: Job) -> None:
    workspace = job.workspace
    _watch_own_files(job)
    watching.note_data(workspace, job.name, signature(_staged(job)))
    _note_model(job)


def _note_model(job: Job) -> None:
    digests = code.digests(job.code()), weights_digest(job), _origin(job), tokenizer_digest(job)
    watching.note_model(job.workspace, job.name, *digests)


def _origin(job: Job) -> str | None:
    """A hash of what `init_from` stands for.

    Every `watch` runs before any `train`. So of an experiment that this pipeline has yet to train,
    the hash also covers what it will be trained from.
    """
    if not (reference := job.config.init_from):
        return None
    if reference in ("latest", f"best:{job.name}"):
        with job.blame():
            raise InputError(
                f"init_from: {reference} would be this stage's own run once it has trained, so "
                "DVC would train again every time. Name a run, or best:EXPERIMENT of another."
            )
    if not (earlier := _built_first(job)):
        return _model_sha256(job)
    sha256 = None
    with suppress(InputError):  # it has not been trained yet
        sha256 = _model_sha256(job)
    config, data = earlier.config.model_dump(mode="json"), signature(_staged(earlier))
    inputs = config, earlier.dataset.source.recipe(), data, code.digests(earlier.code())
    tokenizer = filter(None, [tokenizer_digest(earlier)])
    return json_sha256([sha256, *inputs, weights_digest(earlier), _origin(earlier), *tokenizer])


def _built_first(job: Job) -> Job | None:
    """The experiment of `repro` that `init_from` names."""
    listed, reference = job.params.repro, str(job.config.init_from).rstrip("/")
    for name in (name for name in listed if reference in (f"best:{name}", f"outputs/{name}/run")):
        if job.name in listed and listed.index(name) >= listed.index(job.name):
            raise InputError(
                f"{PARAMS}: repro: list {name} before {job.name}, which starts from it."
            )
        return load(name, None, job.workspace)
    return None


def _model_sha256(job: Job) -> str | None:
    origin = origin_of(job)
    return origin.model_sha256 if origin else None


def _staged(job: Job) -> Dataset:
    return replace(job.dataset, stages=[job.name])


def prepare(job: Job) -> PreparedData:
    return prepare_untracked(_staged(job))


def train(job: Job) -> None:
    """DVC deletes a stage's outputs before it reruns it, so it gets a copy of the run folder."""
    name = os.environ.get("DVC_EXP_NAME")
    tags = {"dvc_experiment": name} if name else {}
    data = prepare(job)
    _watch_own_files(job)
    # Either may be new since `watch`, and the first may have been trained since.
    if job.config.init_from or tokenizer_digest(job):
        _note_model(job)
    with open_run(plan_training(job, detect_hardware(), data), data, tags=tags) as run:
        run.train()
    _copy(run.folder, _outputs(job) / "run")


def evaluate(job: Job) -> None:
    outputs = _outputs(job)
    trained = RunFolder(outputs / "run")
    folder = RunFolder(job.workspace.runs / trained.read_record().name)
    if not folder.record.exists():  # as after `dvc pull` in a fresh clone
        _copy(trained, folder.path)
    with reopen_run(job.workspace, folder, prepare(job)) as run:
        run.evaluate()

    assert run.summary
    result = run.result
    of_text = [name for name in _TEXT_METRICS if result.get(name) is not None]
    names = of_text if run.delivery.record.text else _METRICS
    write_json(outputs / "metrics.json", {name: result[name] for name in names})
    stride = 1 + run.summary.steps // _MOST_POINTS
    steps = [
        event.to_json() for event in folder.events.of_kind(StepEnded) if event.step % stride == 0
    ]
    for name in ("loss", "accuracy"):
        write_json(outputs / f"{name}.json", [{"step": e["step"], name: e[name]} for e in steps])
    write_json(outputs / "confusion.json", _confusion(folder, run.summary.classes))


def _confusion(folder: RunFolder, classes: list[str]) -> list[dict[str, str]]:
    if not classes:  # a language model; dvc.yaml declares the same files for every experiment
        return []
    predictions = read_npz(folder.predictions)
    pairs = zip(predictions["label"], predictions["predicted"], strict=True)
    return [{"actual": classes[actual], "predicted": classes[guess]} for actual, guess in pairs]


def _watch_own_files(job: Job) -> None:
    own_weights = job.config.model.get("weights") != "imagenet" and weights_digest(job)
    own_model = job.code() or own_weights or tokenizer_digest(job)
    if own_model or job.config.init_from or job.dataset.source.may_change:
        watching.keep_watching(job.workspace)


def _outputs(job: Job) -> Path:
    return job.workspace.root / "outputs" / job.name


def _copy(folder: RunFolder, target: Path) -> None:
    """Leave out checkpoints, and mlflow.json, which holds only for this workspace's store."""
    left_out = shutil.ignore_patterns(".*", folder.receipt.name, "checkpoints", "slurm")
    with atomic(target) as draft:
        shutil.copytree(folder.path, draft, ignore=left_out, copy_function=shutil.copyfile)
