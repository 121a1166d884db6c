"""A worker process: `python -m meshrun.training.worker REQUEST REPLY`, both JSON files.

A request without a job has it import its engine, and wait for the next.
"""

import fcntl
import gc
import importlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from meshrun import engines
from meshrun.engines.interface import Engine
from meshrun.engines.starting import Cluster, Options
from meshrun.engines.variables import CORES
from meshrun.errors import DivergedError, InputError, MeshrunError, TransientError
from meshrun.files import write_json
from meshrun.formats.checkpoints import Checkpoint
from meshrun.formats.event_log import EventLog
from meshrun.formats.host_files import Attempt, HostFiles, Membership, is_disk_full
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import Settings
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import TextTask
from meshrun.formats.zipped import write_npz
from meshrun.models import own
from meshrun.privacy import scrub
from meshrun.sharding.plan import Layout, Plan
from meshrun.training.heartbeat import Heartbeat, Stopped
from meshrun.training.imports import refuse_others

if TYPE_CHECKING:
    from meshrun.training.compilations import Compilations

# A worker that is kept for several jobs is given only those that its engine suits.
_started: list[Engine] = []


@cache
def _compilations() -> "Compilations":
    from meshrun.training.compilations import Compilations

    return Compilations()


class RunJobs:
    """The jobs that work in a run folder. Creating this starts the engine."""

    def __init__(
        self, paths: Mapping[str, str | None], heartbeat: Heartbeat, addresses: Sequence[str]
    ) -> None:
        self._paths = {name: Path(path) for name, path in paths.items() if path}
        self._folder, self._heartbeat = RunFolder(self._paths["run"]), heartbeat
        # The command alone writes events.jsonl, and copies this file into it.
        self._folder.events = EventLog(self._paths["events"], create=False)
        self._record, self._plan = self._folder.read_record(), self._folder.read_plan()
        self._initial = self._folder.initial if self._record.origin else None
        settings = self._record.settings
        options = _options(self._paths["cache"] / settings.engine, settings.matmul_precision)
        options = options._replace(pytorch_axes=bool(self._record.module))
        if len(addresses) > 1:
            cluster = Cluster(heartbeat.host, list(addresses), settings.stall_seconds)
            options = options._replace(cluster=cluster)
        _started[:] = _started or [engines.start(settings.engine, self._plan, options)]
        self._engine = _started[0]
        if addresses:
            heartbeat.listen_for_signals()  # again: the engine may have replaced the handlers
        from meshrun.training.components import RunData

        prepared = PreparedData.open(self._paths["data"])
        self._data = RunData(self._record, prepared, self._paths.get("tokens"))

    def _setup(self) -> tuple[Engine, Plan, Settings, Any]:
        from meshrun.training.components import components_for

        engine, plan, events = self._engine, self._plan, self._folder.events
        paths = self._paths.get("pretrained"), self._paths.get("features"), self._initial
        components = components_for(engine, plan, self._record, self._data, events, *paths)
        return engine, plan, self._record.settings, components

    def train(self, checkpoint: str | None, needed: Sequence[tuple[int, float]] = ()) -> None:
        from meshrun.training.loop import Trainer

        saved = Checkpoint(self._folder.checkpoints / checkpoint) if checkpoint else None
        trainer, known = Trainer(*self._setup()), _compilations()
        trainer.compilation = known.take(self._record, self._plan)
        try:
            trainer.train(self._folder, self._heartbeat, saved, dict(needed))
        finally:
            if trainer.compilation:
                known.keep(self._record, self._plan, trainer.compilation)

    def probe(self, nudge: int) -> None:
        from meshrun.training.probe import Probe

        Probe(*self._setup(), nudge=nudge).train(self._folder, self._heartbeat)

    def time(self, socket: str) -> None:
        from meshrun.training.timer import Timer

        Timer(*self._setup()).serve(socket)

    def evaluate(self, validated: list[list[float]] | None, earlier: bool) -> dict[str, Any]:
        """`validated` are the first outputs of the kept model, which may be an `earlier` one."""
        from meshrun.training.components import uncut_model
        from meshrun.training.evaluation import evaluate
        from meshrun.training.saved_check import Kept, SavedModelCheck

        if not self._record.parent:  # no trial follows, and TensorFlow's step holds its state
            _compilations.cache_clear()
        engine, settings, data = self._engine, self._record.settings, self._data
        shared, check = (engine, self._plan, self._folder, data.objective()), None
        if validated:
            start = self._folder.model if self._record.module else self._paths.get("pretrained")
            rebuild = partial(
                uncut_model, engine, self._plan, self._record, data.prepared, start, self._initial
            )
            trained = Kept(data.fields("validation"), np.array(validated), rebuild, earlier)
            check = SavedModelCheck(*shared, settings, trained)
        return evaluate(*shared, data.fields("test"), self._heartbeat, check, self._record.text)


def describe(
    model: dict[str, Any], shape: list[int], classes: int, text: dict[str, Any] | None = None
) -> dict[str, Any]:
    from meshrun.training.components import describe_model

    return describe_model(model, shape, classes, TextTask.from_json(text) if text else None)


def weights(model: str, paths: list[str], output: str) -> None:
    """Write a Keras file's weights under the `paths` of its plan, since loading may change one."""
    from meshrun.training.components import load_keras_model

    values = load_keras_model(Path(model))[1]
    names = paths or [variable.path for variable, _ in values]
    write_npz(Path(output), zip(names, (value for _, value in values), strict=False))


def trace(cache: str, most_loaded: int | None, **request: Any) -> dict[str, Any]:
    """A PyTorch model's `file` in `cache`; or its `outline`, if it has over `most_loaded` bytes."""
    from meshrun.models.torch.exporting import export
    from meshrun.models.torch.outline import outline

    given = request["model"], request["shape"], request["classes"], request.get("text")
    try:
        if most_loaded is not None and (found := outline(*given, most_loaded)):
            return {"outline": found}
    except Exception:  # it may read its weights as it is built. A real fault comes again below
        traceback.print_exc()
    file = export(cache=Path(cache), **request)
    return {"file": file.name} if file else {}


def predict(inputs: str, shape: list[int], output: str, model: str, **settings: Any) -> None:
    """Read a file of raw uint8 inputs, and write one of raw float32 outputs."""
    engine, layout = _started_for(model, **settings)
    from meshrun.training import evaluation

    rows = np.memmap(inputs, np.uint8, "r").reshape(-1, *shape)
    with Path(output).open("wb") as stream:
        for batch in evaluation.saved_outputs(engine, layout, Path(model), rows):
            stream.write(batch.astype(np.float32).tobytes())


def on_text(
    action: str, given: dict[str, Any], text: dict[str, Any], model: str, **settings: Any
) -> None:
    """`action` is a method of `TextJobs`."""
    engine, layout = _started_for(model, **settings)
    from meshrun.training.text_jobs import TextJobs

    getattr(TextJobs(engine, layout, Path(model), TextTask.from_json(text)), action)(**given)


def _started_for(
    model: str, engine: str, layout: dict[str, Any], cache: str, matmul_precision: str
) -> tuple[Engine, Layout]:
    options = _options(Path(cache, engine), matmul_precision)
    options, mesh = options._replace(pytorch_axes=model.endswith(".npz")), Layout(**layout)
    return engines.start(engine, mesh, options), mesh


def _options(cache: Path, matmul_precision: str) -> Options:
    return Options(cache, matmul_precision == "highest", cores=int(os.environ[CORES]))


_JOBS: dict[str, Callable[..., object]] = {
    job.__name__: job for job in (describe, weights, trace, predict, on_text)
}


def main(request_path: str, reply_path: str) -> None:
    gc.set_threshold(50_000)  # imports create many objects that are never garbage
    request = json.loads(Path(request_path).read_bytes())
    refuse_others(os.environ["KERAS_BACKEND"], bool(request["code"]))
    own.folder = request["code"] and Path(request["code"])
    if not request["job"]:
        _import_ahead(request["engine"])
    elif "group" not in request:
        return write_json(Path(reply_path), _answer(request, Heartbeat(), ()))

    while True:
        if request["job"]:
            _work_in_group(request, Path(reply_path))
        following = Path(request["next"])
        while not following.exists():
            time.sleep(0.01)
        request = json.loads(following.read_bytes())
        reply_path = request["reply"]


def _import_ahead(engine: str) -> None:
    """None of these takes a device. If one fails, it fails again for the job, which reports it."""
    gc.disable()
    with suppress(Exception):
        for module in (engines.ENGINES[engine].module, "meshrun.training.components"):
            importlib.import_module(module)
    gc.freeze()  # so that no later collection scans the libraries
    gc.enable()


def _work_in_group(request: dict[str, Any], reply_path: Path) -> None:
    """It returns only if the worker is kept for a next request."""
    group = Membership.from_json(request["group"])
    files = HostFiles(Path(request["arguments"]["paths"]["run"]))
    heartbeat = Heartbeat(group.host, group.attempt, group.names)
    heartbeat.listen_for_signals()
    heartbeat.report_to(Attempt(files, group.attempt), group.ping_address)
    with files.writer_lock.open("a") as lock:
        if heartbeat.host == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        reply = _answer(request, heartbeat, group.addresses)
        heartbeat.expect_pause()
        sys.stdout.flush()
        if "next" in request:
            heartbeat.ended.set()
            files.post(reply_path, reply)
            gc.collect()  # the devices' memory is needed for the next state
            return
        for stream in (1, 2):  # the engine would log the other hosts' exit as a fatal error
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        files.post(reply_path, reply)
        threading.Event().wait()  # exiting before the other hosts would look like a crash to them


def _answer(
    request: dict[str, Any], heartbeat: Heartbeat, addresses: Sequence[str]
) -> dict[str, Any]:
    name, arguments = request["job"], request["arguments"]
    try:
        job = _JOBS.get(name) or getattr(
            RunJobs(arguments.pop("paths"), heartbeat, addresses), name
        )
        return {"result": job(**arguments)}
    except Stopped as stopped:
        return {"stopped": stopped.step}
    except MeshrunError as error:
        kind = {"exit_status": error.exit_status, "transient": isinstance(error, TransientError)}
        kind["diverged"] = isinstance(error, DivergedError)
        return {"error": scrub(str(error)), **kind}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        message = scrub(f"{type(error).__name__}: {error}")
        if is_disk_full(error):
            return {"error": message, "disk_full": True}
        mistake = own.explain(error)
        if own.folder and name in ("describe", "trace"):  # it runs nothing but the user's model
            mistake = mistake or f"model: {type(error).__name__}: {own.one_line(error)}"
        if mistake:
            return {"error": scrub(mistake), "exit_status": InputError.exit_status}
        return {"error": message, "unexpected": True}


if __name__ == "__main__":
    main(*sys.argv[1:])
