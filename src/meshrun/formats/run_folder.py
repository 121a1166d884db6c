"""The run folder: the record of a run, from which everything in MLflow is derived."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from meshrun.errors import InputError
from meshrun.files import read_json
from meshrun.formats.document import FORMAT
from meshrun.formats.event_log import EventLog
from meshrun.formats.record import Record
from meshrun.sharding.plan import FORMAT as PLAN_FORMAT
from meshrun.sharding.plan import Plan

MODEL_FILES = ("model.keras", "model.npz")  # of a Keras model, and of a traced PyTorch module


def model_in(folder: Path) -> Path:
    files = [folder / name for name in MODEL_FILES]
    return next(filter(Path.exists, files), files[0])


def _inside(name: str) -> "cached_property[Path]":
    """Made when it is used: listing a thousand runs would spend a tenth of its time on paths."""
    return cached_property(lambda folder: folder.path / name)


class RunFolder:
    record = _inside("run.json")  # written before the first step, and on resuming
    plan = _inside("plan.json")
    code = _inside("code")  # a copy of the files of the user's own model, if it is one
    predictions = _inside("predictions.npz")
    tokenizer = _inside("tokenizer")  # a folder, in a run on text
    probe = _inside("probe.npz")
    result = _inside("result.json")
    digest = _inside("digest.json")
    receipt = _inside("mlflow.json")  # how much of the run MLflow has
    checkpoints = _inside("checkpoints")
    initial = _inside("checkpoints/initial.npz")  # the weights that `init_from` gave
    worker_log = _inside("worker.log")

    def __init__(self, path: Path) -> None:
        self.path, self.events = path, EventLog(path / "events.jsonl")

    @property
    def model(self) -> Path:
        return model_in(self.path)

    def log_of(self, host: int) -> Path:
        return self.path / f"worker-{host}.log" if host else self.worker_log

    def read_record(self) -> Record:
        document = read_json(self.record, FORMAT)
        with _parsing(self.record):
            return Record.from_json(document)

    def read_plan(self) -> Plan:
        document = read_json(self.plan, PLAN_FORMAT)
        with _parsing(self.plan):
            return Plan.from_json(document)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    """Damage inside a key leaves valid JSON."""
    try:
        yield
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: a key is missing or unknown ({error}).") from None
