"""The kinds of event in events.jsonl. docs/reference/runs.md describes each kind."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from time import time
from typing import Any, ClassVar

from meshrun.formats.document import Document

GRADIENT_NORM = "gradient_norm"  # among a step's scores, with `clip_norm`


class Event(Document):
    kind: ClassVar[str] = ""
    time: float = field(default_factory=lambda: round(time(), 3))
    # Any event may add these to its run in MLflow. The files are the run folder's.
    files: Sequence[str] | None = None
    tags: Mapping[str, str] | None = None
    metrics: Mapping[str, float] | None = None


class Status(Event):
    kind = "status"
    status: str  # RUNNING, FINISHED, FAILED or KILLED
    reason: str | None
    version: int | None = None


class Resumed(Event):
    kind = "resumed"
    number: int
    step: int
    reason: str
    hardware: str
    engine: str
    accelerator: str
    devices: int
    processes: int
    mesh: dict[str, int]
    version: Mapping[str, str | None]  # of each package


class Sampled(Event):
    kind = "sampled"  # the pictures of the data have been drawn


class Listed(Event):
    kind = "listed"  # the index of a challenger's examples has been written


class Extracting(Event):
    kind = "extracting"
    done: int
    total: int


class Extracted(Event):
    kind = "extracted"
    features_computed: int
    features_cached: int
    feature_seconds: float


class Compiled(Event):
    kind = "compiled"
    compile_seconds: float
    devices: int
    processes: int
    last_step: int
    device_names: list[str]
    reused: bool | None = None  # the step is one that an earlier trial of its sweep compiled


class StepEnded(Event):
    kind = "step"
    step: int
    loss: float | None  # None stands for NaN, which JSON lacks
    epoch: int
    learning_rate: float
    scores: Mapping[str, float]
    throughput: float | None = None  # this and the rates only at logged steps
    rate: float | None = None
    global_rate: float | None = None


class EpochEnded(Event):
    kind = "epoch"  # as the first release called it, which validated only after epochs
    epoch: int
    step: int
    scores: Mapping[str, float]  # train_<metric> and validation_<metric>
    validation_examples: int
    validation_seconds: float
    first_outputs: list[list[float]] | None = None  # which the saved model must give again
    by_step: bool | None = None  # with `validate_every`, so an epoch may have several, or none

    @property
    def position(self) -> int:
        """On a chart's axis."""
        return self.step if self.by_step else self.epoch


class HostsTimed(Event):
    kind = "hosts"
    step: int
    rates: Mapping[str, Sequence[float]]  # each figure, for each host


class Lagging(Event):
    kind = "lagging"
    warning: str


class Profiled(Event):
    kind = "profiled"
    profile: dict[str, Any]


class Trained(Event):
    kind = "trained"
    steps: int
    epochs: int
    stopped_early: bool
    kept_epoch: int
    kept_step: int | None = None  # None in a run that the first release trained
    scores: Mapping[str, float]  # of the validation that was kept
    examples_per_second: float
    tokens_per_second: float | None = None
    data_wait_share: float
    train_seconds: float
    flops_per_example: int
    flops_per_second: float
    weights_sha256: str
    peak_device_memory_bytes: int | None
    warnings: list[str] | None = None

    @property
    def kept_earlier(self) -> bool:
        return self.kept_step < self.steps if self.kept_step else self.kept_epoch < self.epochs

    def kept(self, validation: EpochEnded) -> bool:
        if self.kept_step:
            return validation.step == self.kept_step
        return validation.epoch == self.kept_epoch


class Pruned(Event):
    kind = "pruned"  # a sweep's trial has ended at a validation, without a model
    step: int


class Measured(Event):
    kind = "measured"
    peak_memory_bytes: int
    validation_bits_per_byte: float | None = None  # of a language model's kept validation
    warnings: list[str]


class Evaluated(Event):
    kind = "evaluated"
    scores: Mapping[str, float]  # test_<metric>
    test_examples: int
    test_seconds: float
    test_tokens: int | None = None  # that a language model predicted
    test_classes: Mapping[str, Any] | None = None
    warnings: list[str] | None = None


class Probed(Event):
    kind = "probed"


class Timed(Event):
    kind = "timed"
    round: int | None = None


class Judged(Event):
    kind = "judged"
    heading: str
    text: str | None
    view: Sequence[str] | None  # the parameters of a saved view in MLflow


# These survive a rewind to a checkpoint, because replaying the steps does not write them again.
HISTORY = (Status, Resumed, Sampled, Listed, Judged)
