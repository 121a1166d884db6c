"""Fetch the champion, and run it and the challenger on the same validation examples."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meshrun.config.experiment import AUTO
from meshrun.data.dataset import Dataset
from meshrun.data.images import example_index
from meshrun.data.images.decoding import from_array
from meshrun.data.images.example_index import ExampleIndex
from meshrun.data.images.photos import Form
from meshrun.data.sources.own import Own
from meshrun.data.sources.stored import Stored
from meshrun.errors import InputError, TransientError
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import Record
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import CLASSIFICATION
from meshrun.launch.environment import find_python
from meshrun.planning.job import Job
from meshrun.retraining.gate import Answers
from meshrun.retraining.indexes import Index, index_of, read_index
from meshrun.runs.runner import Runner
from meshrun.runs.saved_model import SavedModel, open_saved_model
from meshrun.tracking.failures import StoreError
from meshrun.tracking.registry import ALIAS, Registry, Version
from meshrun.tracking.store import Store
from meshrun.versioning.datasets import prepare


@dataclass(frozen=True)
class Champion:
    model: SavedModel
    record: Record
    examples: Index
    accepted: Index | None  # those of a later attempt, whose labels the user has accepted


def examples_of(store: Store, run_id: str) -> Index:
    """The examples that a retraining's run recorded, from MLflow."""
    with tempfile.TemporaryDirectory(prefix="meshrun-") as scratch:
        file = store.download(f"runs:/{run_id}/{example_index.FILE}", Path(scratch))
        return read_index(file)


@contextmanager
def open_champion(
    job: Job, data: PreparedData, registry: Registry, version: Version
) -> Iterator[Champion]:
    store, run_id = registry.store, version.run_id
    with ExitStack() as stack:
        scratch = stack.enter_context(job.workspace.scratch())
        try:
            uri = f"models:/{registry.name}/{version.number}"
            model = stack.enter_context(open_saved_model(uri, job.workspace))
            if not run_id:
                raise InputError("it names no run, so what it was trained on is unknown.")
            file = store.download(f"runs:/{run_id}/run.json", scratch)
            record = RunFolder(file.parent).read_record()
            if version.decision:
                own = examples_of(store, run_id)
            else:
                own = _from_dvc(job, data, record, run_id)
            later = version.tags.get("accepted_labels")
            champion = Champion(model, record, own, examples_of(store, later) if later else None)
        except StoreError:  # the champion itself may be sound
            raise
        except InputError as error:
            raise InputError(
                f"the champion, version {version.number} of {registry.name}, cannot be compared "
                f"with: {error}\nGive the alias {ALIAS} to another version in MLflow, or delete it."
            ) from None
        yield champion


def _from_dvc(job: Job, data: PreparedData, record: Record, run_id: str) -> Index:
    """A model that a user registered from an ordinary run has no index, so rebuild it."""
    if record.trained_on.fingerprint != data.fingerprint:
        source = Stored(source="dvc", hash=record.trained_on.dvc_hash)
        data = prepare(Dataset(job.workspace, f"restored-{run_id[:8]}", source, []))
        if data.kind == "images" and data.origin and "contents" not in data.origin:
            raise InputError("its data does not say which photos it was made from.")
    return index_of(data, record.text.objective if record.text else CLASSIFICATION)


def compare_models(
    job: Job,
    data: PreparedData,
    examples: ExampleIndex,
    challenger: SavedModel,
    champion: Champion | None,
) -> Answers:
    """Of two classifiers that take the same kind of input."""
    earlier = champion and champion.examples
    rows = examples.unseen(*[earlier] if isinstance(earlier, ExampleIndex) else [])
    labels, classes = data.labels("validation")[rows], np.array(data.classes)
    truth = classes[labels]
    if not len(rows):
        return Answers(truth, truth)
    ours = _probabilities(runner_of(job, challenger), data, rows)
    predicted = classes[ours.argmax(axis=1)]
    if champion is None:
        return Answers(truth, predicted)
    model = champion.model
    if model.text or model.form == challenger.form:
        theirs = _probabilities(runner_of(job, model), data, rows)
    else:
        pictures = examples.pictures[examples.rows("validation")][rows].tolist()
        with _in_form(job.dataset, data, rows, pictures, model.form) as reshaped:
            theirs = runner_of(job, model).probabilities(reshaped)
    old = np.isin(classes, model.classes)
    restricted = None if old.all() else classes[np.where(old, ours, -1).argmax(axis=1)]
    baseline = np.array(model.classes)[theirs.argmax(axis=1)]
    return Answers(truth, predicted, baseline, restricted, old[labels])


def _probabilities(
    runner: Runner, data: PreparedData, rows: NDArray[np.intp]
) -> NDArray[np.float32]:
    if data.kind == "images":
        images = data.split("validation").images
        return runner.probabilities(images[row] for row in rows)
    texts = data.texts("validation")
    return runner.probabilities_of_texts(texts[row] for row in rows)


def runner_of(job: Job, model: SavedModel) -> Runner:
    """Both models run on the engine and accelerator that the experiment has now."""
    config = job.config
    engine = None if config.engine == AUTO else config.engine  # None: the one that trained it
    python = config.python_for(engine or model.card.get("engine", "jax"))
    python = python and find_python(python, job.workspace.home)
    return model.runner(engine, python, config.accelerator)


@contextmanager
def _in_form(
    dataset: Dataset, data: PreparedData, rows: NDArray[np.intp], pictures: list[int], form: Form
) -> Iterator[Iterator[NDArray[np.uint8]]]:
    """The champion's inputs, from the original photos: resizing twice would handicap it."""
    if not isinstance(dataset.source, Own):
        images = data.split("validation").images
        yield (from_array(images[row], *form) for row in rows)
        return
    with dataset.blame(), dataset.source.collect(dataset.workspace, form=form) as collection:
        found = {
            example_index.identity(example.content): example for example in collection.examples
        }
        if not found.keys() >= set(pictures):
            raise TransientError("validation photos were removed during the training. Try again.")
        yield (collection.pixels(found[picture]) for picture in pictures)
