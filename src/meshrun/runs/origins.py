"""`init_from`: find the trained model that a run starts from, and take the weights that fit."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from meshrun.cache_files import read_cached_json, write_cached_json
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.errors import InputError, some
from meshrun.files import atomic, sha256_of
from meshrun.formats.record import Origin, Record
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.zipped import checked_members, is_whole, write_npz
from meshrun.launch.local import WorkerSpec, run_worker
from meshrun.models import transfer
from meshrun.models.torch.graph.stored import ModuleFile
from meshrun.planning.job import Job
from meshrun.planning.modules import traced_module
from meshrun.planning.shapes import keras_workers
from meshrun.progress import log
from meshrun.runs.saved_model import SavedModel, open_saved_model
from meshrun.sharding.plan import Plan
from meshrun.tracking.failures import NotFoundError
from meshrun.tracking.store import Store

_MOST_NAMED = 12
_FORMAT = 1  # of the cached list of an origin's tokens


def origin_of(job: Job) -> Origin | None:
    """It is looked up once for all variants of a job, since each of them moves `latest`."""
    if not (reference := job.config.init_from):
        return None
    if job.resumes and (began := RunFolder(job.resumes).read_record().origin):
        return began
    if reference not in job.origins:
        job.origins[reference] = _fetched(job, reference)
    return job.origins[reference]


def with_origin(record: Record, job: Job, plan: Plan) -> Record:
    """Decide which variables are taken. It raises if there are none."""
    if not (origin := origin_of(job)):
        return record
    if not job.resumes:
        origin = _matched(origin, job, record, plan)
    experiment = record.experiment | {"init_from": origin.reference}
    return replace(record, origin=origin, experiment=experiment)


def write_initial(folder: RunFolder, origin: Origin, job: Job, plan: Plan) -> None:
    """The run keeps its own copy, so that it can be resumed whatever becomes of its origin."""
    if not (job.resumes and is_whole(folder.initial)):
        with np.load(_weights(job, origin)) as stored, atomic(folder.initial) as draft:
            left = {*origin.fresh, *origin.unused}
            paths = (path for path in stored if path not in left)
            values = ((path, stored[path]) for path in paths)
            if tokens := _vocabularies(job, origin):
                ours = _shapes(job, plan)
                values = ((path, tokens.carried(path, ours[path], x)) for path, x in values)
            write_npz(draft, values)


def _shapes(job: Job, plan: Plan) -> dict[str, list[int]]:
    shapes = {v.path: v.shape for v in plan.variables}
    if module := traced_module(job):
        file = ModuleFile(module)
        shapes |= {p: list(file.tensors[p].shape) for p in _state(file) if p not in shapes}
    return shapes


def _vocabularies(job: Job, origin: Origin) -> transfer.Vocabularies | None:
    """Where the two models have different tokenizers."""
    ours = job.text.tokenizer if job.text else None
    if not ours or origin.tokenizer_sha256 in (None, ours.sha256):
        return None
    file = _cached(job, origin.model_sha256).with_suffix(".json")
    if not read_cached_json(file, _FORMAT):
        _fetched(job, origin.reference)
    theirs = (read_cached_json(file, _FORMAT) or {})["tokens"]
    return transfer.Vocabularies(ours.tokens(), theirs)


def _matched(origin: Origin, job: Job, record: Record, plan: Plan) -> Origin:
    with np.load(_weights(job, origin)) as stored:
        theirs = {path: stored[path].shape for path in stored}
    ours, classes, carried = _shapes(job, plan), record.trained_on.classes, list[str]()
    if tokens := _vocabularies(job, origin):
        carried = [
            p for p in ours if p in theirs and tokens.axis(p, ours[p], theirs[p]) is not None
        ]
        theirs |= {path: tuple(ours[path]) for path in carried}
    other_classes = classes != origin.classes
    planned = {v.path: v.shape for v in plan.variables}  # without constants, such as a mean image
    axis = 0 if record.module else -1
    head = transfer.head_of(planned, len(classes), axis) if other_classes else ()
    paths = transfer.taken({path: x for path, x in ours.items() if path not in head}, theirs)
    if not paths:
        with job.blame():
            raise InputError(
                f"init_from: this model has no layer in common with {origin.name}, by name and "
                f"shape. It has {some(list(ours), 6)}; that has {some(list(theirs), 6)}."
            )
    fresh, unused = [p for p in ours if p not in paths], [p for p in theirs if p not in ours]
    log.info("Starting from %s: %d of %d variables.", origin.name, len(paths), len(ours))
    log.info("  Taken: %s", _named(paths))
    if tokens and carried:
        log.info("  Its tokenizer differs. The embeddings of %d tokens are taken.", tokens.shared)
    elif tokens:
        log.warning(
            "%s had another tokenizer, so its embeddings stand for other tokens.", origin.name
        )
    if fresh:
        why = ", since the classes differ" * (other_classes and set(fresh) <= set(head))
        log.info("  Starting afresh%s: %s", why, _named(fresh))
    if unused:
        log.info("  Not in this model: %s", _named(unused))
    return replace(origin, fresh=fresh, unused=unused)


def _named(paths: Sequence[str]) -> str:
    if len(paths) <= _MOST_NAMED:
        return ", ".join(paths)
    first = ", ".join(paths[: _MOST_NAMED - 1])
    return f"{first} and {len(paths) - _MOST_NAMED + 1:,} more, up to {paths[-1]}"


def _weights(job: Job, origin: Origin) -> Path:
    """The cache may have been emptied since the origin was found."""
    file = _cached(job, origin.model_sha256)
    if not is_whole(file) and _fetched(job, origin.reference).model_sha256 != origin.model_sha256:
        raise InputError(f"init_from: the model of {origin.name} has changed. Start a new run.")
    return file


def _cached(job: Job, model_sha256: str) -> Path:
    return job.workspace.state("weights") / "trained" / f"{model_sha256}.npz"


def _fetched(job: Job, reference: str) -> Origin:
    workspace = job.workspace
    try:
        with open_saved_model(reference, workspace, base=workspace.root) as model:
            run, digest = _its_run(model), sha256_of(model.file)
            if not is_whole(file := _cached(job, digest)):
                with atomic(file) as draft:
                    _extract(model, run, job, draft)
            if model.tokenizer:
                listed = {"version": _FORMAT, "tokens": Tokenizer.load(model.tokenizer).tokens()}
                write_cached_json(file.with_suffix(".json"), listed)
            return Origin(
                reference=model.mlflow_run_id or str(model.run_dir or reference),
                name=model.run_name or reference,
                experiment=run.read_record().experiment_name if run else None,
                mlflow_run_id=model.mlflow_run_id,
                model_sha256=digest,
                classes=model.classes,
                tokenizer_sha256=model.text.tokenizer_sha256 if model.text else None,
            )
    except InputError as error:
        with job.blame():
            raise type(error)(f"init_from: {error}") from None


def _its_run(model: SavedModel) -> RunFolder | None:
    """A folder with the record and the plan of the run that trained it."""
    if model.run_dir:
        return RunFolder(model.run_dir)
    if model.mlflow_run_id and (store := Store(model.workspace)).exists:
        with suppress(NotFoundError):  # a model may outlive its run
            for name in ("run.json", "plan.json"):
                store.download(f"runs:/{model.mlflow_run_id}/{name}", model.scratch / "run")
            return RunFolder(model.scratch / "run")
    return None


def _state(module: ModuleFile) -> list[str]:
    """The paths of its `state_dict`, which also has buffers that training leaves as they are."""
    saved = [path for path, _ in module.description["state_dict"].values()]
    return list(
        dict.fromkeys([*(each["path"] for each in module.description["variables"]), *saved])
    )


def _extract(model: SavedModel, run: RunFolder | None, job: Job, out: Path) -> None:
    """By path. Adapters are left out, since a saved model has them merged."""
    if "module" in model.card:
        checked_members(model.file)
        file = ModuleFile(model.file)
        return write_npz(out, ((path, file.tensors[path]) for path in _state(file)))
    planned = [variable.path for variable in run.read_plan().variables] if run else []
    engine, python = keras_workers(job)
    arguments = {"model": str(model.file), "paths": planned, "output": str(out)}
    run_worker("weights", arguments, WorkerSpec(engine, "cpu", python, model.code))
