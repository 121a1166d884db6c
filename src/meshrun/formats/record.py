"""run.json: what was asked for, and the data, machine and code that it ran on."""

from collections.abc import Sequence
from dataclasses import field
from functools import cached_property
from typing import Any

from meshrun.formats.document import FORMAT, Document
from meshrun.formats.dotted import dotted
from meshrun.formats.text_task import TextTask


class Settings(Document):
    """The keys of an experiment that a run acts on, with every `auto` resolved."""

    dataset: str
    model: dict[str, Any]
    engine: str
    python: str | None
    accelerator: str
    devices: int
    processes: int
    launcher: str
    slurm: dict[str, Any] | None
    mesh: dict[str, int]
    precision: str
    matmul_precision: str
    rewrites: bool
    remat: bool | None
    seed: int
    batch_size: int
    batch_size_per_device: int
    epochs: int | None
    steps: int | None
    validate_every: int | None
    repeat: int
    optimizer: dict[str, Any]
    schedule: dict[str, Any]
    average: float | None
    label_smoothing: float
    mask_rate: float | None
    augment: dict[str, Any] | None
    class_weight: str | None
    early_stopping: int | None
    keep: str
    monitor: str
    log_every: int
    log_devices: bool
    profile: bool
    stop_at_step: int | None
    checkpoint_every: int | None
    restarts: int
    stall_seconds: float

    def steps_per_epoch(self, examples: int) -> int:
        return examples * self.repeat // self.batch_size

    def total_steps(self, examples: int) -> int:
        """The length of the schedule."""
        return self.steps or self.steps_per_epoch(examples) * (self.epochs or 1)

    def last_step(self, examples: int) -> int:
        total = self.total_steps(examples)
        return min(total, self.stop_at_step or total)


class DataRecord(Document):
    classes: list[str]  # none for a language model
    image_shape: list[int]  # empty for text
    splits: dict[str, int]  # the examples in each; of packed text, the rows
    fingerprint: str
    skipped: list[Any]
    duplicates: list[Any]
    dvc_hash: str
    recipe: dict[str, Any]
    kind: str | None = None  # text or tokens; None for images


class HardwareRecord(Document):
    devices: list[dict[str, Any]]
    engines: dict[str, Any]
    summary: str


class Git(Document):
    commit: str | None
    dirty: bool | None


class Parent(Document):
    id: str
    name: str
    created: float


class Origin(Document):
    """The trained model that `init_from` named."""

    reference: str  # one that goes on naming it, as `latest` would not
    name: str
    experiment: str | None
    mlflow_run_id: str | None
    model_sha256: str
    classes: list[str]
    tokenizer_sha256: str | None = None
    fresh: Sequence[str] = ()  # the run's variables that were not taken from it
    unused: Sequence[str] = ()  # its variables that the run does not have


class ModuleRecord(Document):
    """Of a model that is written in PyTorch."""

    kind: str  # timm, transformers or module
    hub_revision: str | None
    preprocessing: dict[str, Any]
    only_in_pytorch: bool  # it has an operation that meshrun cannot translate


class Beginning(Document):
    """What a run had before it was first resumed."""

    experiment: dict[str, Any]
    hardware: HardwareRecord
    packages: dict[str, str | None]


class Record(Document):
    """A study's own record, and that of a variant that could not start, have no data."""

    version: int = FORMAT
    id: str
    name: str
    created: float
    experiment_name: str
    hardware: HardwareRecord
    platform: str
    packages: dict[str, str | None]
    git: Git
    user: str | None
    tags: dict[str, str]
    experiment: dict[str, Any]  # every key, for MLflow's parameters; `settings` has them typed
    asked: dict[str, Any] | None = None  # the experiment before anything in it was resolved
    data: DataRecord | None = None
    code: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file of an own model
    pretrained_sha256: str | None
    module: ModuleRecord | None = None
    text: TextTask | None = None
    origin: Origin | None = None
    parent: Parent | None = None
    began: Beginning | None = None

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_json(self.experiment)

    @property
    def trained_on(self) -> DataRecord:
        assert self.data, "only a training run has data"
        return self.data

    @property
    def is_language_model(self) -> bool:
        return bool(self.text and self.text.is_language_model)

    @property
    def beginning(self) -> Beginning:
        now = Beginning(experiment=self.experiment, hardware=self.hardware, packages=self.packages)
        return self.began or now

    def parameters(self) -> dict[str, str]:
        """As the run began, because MLflow does not let a parameter change."""
        recipe = self.data.recipe if self.data else {}
        return dict(dotted(self.beginning.experiment)) | dict(dotted({"dataset": recipe}))
