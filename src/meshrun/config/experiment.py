"""The keys of an experiment. docs/reference/params.md is their reference."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializeAsAny,
    field_validator,
    model_serializer,
    model_validator,
)

from meshrun.config.optimizer import KINDS, Factor, Optimizer, Schedule
from meshrun.config.retraining import Retrain
from meshrun.config.section import (
    Count,
    Fraction,
    Integer,
    Number,
    Pattern,
    Section,
    Share,
    choose,
    unrecorded,
    validate,
)
from meshrun.config.slurm import Slurm
from meshrun.errors import InputError, unknown
from meshrun.privacy import has_credential
from meshrun.progress import parse_size

AUTO = "auto"
MAX_DEVICES = 4096
MAX_PROCESSES = 1024
MAX_MICROBATCHES = 4096
MAX_CONTEXT = 1 << 17
DEFAULT_BATCH_SIZE = 128
# A dotted override adds to these, as it would to a section that the file has.
DEFAULT_SECTIONS = {
    "mesh": {"data": -1},
    "optimizer": {"name": "adam"},
    "schedule": {"name": "constant"},
}


class Rule(Section):
    match: Pattern
    spec: list[str | list[str] | None]

    @field_validator("spec", mode="before")
    @classmethod
    def _names_axes(cls, spec: object) -> object:
        if not isinstance(spec, list) or not all(
            entry is None
            or isinstance(entry, str)
            or (isinstance(entry, list) and all(isinstance(axis, str) for axis in entry))
            for entry in spec
        ):
            raise ValueError("should be a list with null, an axis or a list of axes a dimension")
        return spec


class Augment(Section):
    flip: Literal["none", "horizontal", "vertical", "both"] = "none"
    crop: Annotated[Number, Field(ge=0.1, le=1)] = 1.0
    rotation: Annotated[Number, Field(ge=0, le=180)] = 0.0
    brightness: Share = 0.0
    contrast: Share = 0.0
    saturation: Share = 0.0
    hue: Annotated[Number, Field(ge=0, le=0.5)] = 0.0

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """So that runs recorded with only `flip` and `crop` still resume, and hash as they did."""
        return {key: value for key, value in dump(self).items() if value != 0}


_OPTIONAL: dict[str, type[Section]] = {"augment": Augment, "retrain": Retrain, "slurm": Slurm}


def _each(section: type[Section], values: list[Any], where: str) -> list[Section]:
    return [validate(section, value, f"{where}.{at}") for at, value in enumerate(values)]


class Experiment(Section):
    dataset: str
    model: dict[str, Any]
    objective: Literal["classification", "causal_lm", "masked_lm"] = unrecorded("classification")
    tokenizer: Annotated[str, Field(min_length=1)] | None = unrecorded(None)
    context: Annotated[Count, Field(le=MAX_CONTEXT)] | None = unrecorded(None)
    packing: bool = unrecorded(True)
    mask_rate: Annotated[Number, Field(gt=0, lt=1)] | None = unrecorded(None)
    engine: str = "jax"
    python: str | dict[str, str] | None = None
    accelerator: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    devices: int | Literal["auto"] = "auto"
    processes: Annotated[Count, Field(le=MAX_PROCESSES)] = 1
    launcher: Literal["local", "slurm", "join"] = "local"
    slurm: Slurm | None = None
    mesh: dict[str, Integer]
    batch_axes: list[str] = ["data"]
    sharding: list[Rule] | Literal["fsdp", "auto"] = []
    device_memory: str | None = unrecorded(None)
    precision: Literal["float32", "bfloat16"] = "float32"
    matmul_precision: Literal["default", "highest"] = "default"
    rewrites: bool = True
    remat: bool = unrecorded(False)
    seed: Annotated[Integer, Field(ge=0)] = 0
    batch_size: Count | None = None
    batch_size_per_device: Count | None = None
    accumulate: Annotated[Count, Field(le=MAX_MICROBATCHES)] = 1
    epochs: Count | None = 1  # None with `steps`
    steps: Count | None = unrecorded(None)
    validate_every: Count | None = unrecorded(None)
    repeat: Count = 1
    optimizer: SerializeAsAny[Optimizer]
    schedule: SerializeAsAny[Schedule]
    average: Annotated[Number, Field(gt=0, lt=1)] | None = unrecorded(None)
    init_from: str | None = unrecorded(None)
    label_smoothing: Fraction = 0.0
    augment: Augment | None = None
    class_weight: Literal["balanced"] | None = None
    early_stopping: Count | None = None
    keep: Literal["last", "best"] = "last"
    monitor: Literal["validation_loss", "validation_accuracy"] = "validation_loss"
    log_every: Count = 20
    log_devices: bool = False
    profile: bool = False
    stop_at_step: Count | None = None
    checkpoint_every: Count | None = 500
    restarts: Annotated[Integer, Field(ge=0)] = 3
    stall_seconds: Annotated[Number, Field(ge=3)] = 60.0
    # Left out of a run's record: it changes no training, and a webhook's address is a secret.
    retrain: Retrain | None = Field(None, exclude=True)

    @classmethod
    def parse(cls, value: object, where: str) -> Self:
        """Check nested sections one by one, so that each error lists that section's keys."""
        if not isinstance(value, Mapping):
            return validate(cls, value, where)
        fields = {**DEFAULT_SECTIONS, **value}
        if fields.get("epochs") is None:
            fields["epochs"] = 1 if fields.get("steps") is None else None
        optimizer, key = fields["optimizer"], "learning_rate_factors"
        if isinstance(optimizer, Mapping) and isinstance(optimizer.get(key), list):
            factors = _each(Factor, optimizer[key], f"{where}.optimizer.{key}")
            fields["optimizer"] = {**optimizer, key: factors}
        for key, kinds in KINDS.items():
            fields[key] = choose(kinds, fields[key], f"{where}.{key}", tag="name", noun=key)
        if isinstance(rules := fields.get("sharding"), list):
            fields["sharding"] = _each(Rule, rules, f"{where}.sharding")
        for key, section in _OPTIONAL.items():
            if fields.get(key) is not None:
                fields[key] = validate(section, fields[key], f"{where}.{key}")
        if fields.get("augment") == Augment():  # it would change no image
            fields["augment"] = None
        if fields.get("early_stopping"):
            fields.setdefault("keep", "best")
        return validate(cls, fields, where)

    @field_validator("model", mode="before")
    @classmethod
    def _has_a_name(cls, model: object) -> object:
        fields = {"name": model} if isinstance(model, str) else model
        if not isinstance(fields, Mapping) or not isinstance(fields.get("name"), str):
            raise ValueError("should be a map with a name, such as {name: sharded_cnn}")
        return fields

    def python_for(self, engine: str) -> str | None:
        """The interpreter of that engine's workers, where it is not meshrun's own."""
        return self.python.get(engine) if isinstance(self.python, dict) else self.python

    @field_validator("python", mode="before")
    @classmethod
    def _paths(cls, python: object) -> object:
        paths = python.values() if isinstance(python, Mapping) else [python]
        if python is not None and not all(isinstance(path, str) and path for path in paths):
            raise ValueError("should be an interpreter's path, or a map from engines to paths")
        return python

    @field_validator("init_from", mode="before")
    @classmethod
    def _a_reference(cls, reference: object) -> object:
        if reference is not None and not (isinstance(reference, str) and reference.strip()):
            raise ValueError("should name a run. Quote an id that looks like a number")
        return reference

    @field_validator("devices", mode="before")
    @classmethod
    def _auto_or_a_count(cls, devices: object) -> object:
        count = int(devices) if isinstance(devices, str) and devices.isdecimal() else devices
        if count != "auto" and not (type(count) is int and 1 <= count <= MAX_DEVICES):
            raise ValueError(f"should be auto or a whole number from 1 to {MAX_DEVICES}")
        return count

    @property
    def device_bytes(self) -> int | None:
        return parse_size(self.device_memory, "device_memory") if self.device_memory else None

    @field_validator("device_memory", mode="before")
    @classmethod
    def _a_size(cls, text: object) -> object:
        try:
            return None if text is None else parse_size(str(text), "") and text
        except InputError:
            raise ValueError("should be a size, such as 16GB or 95GiB") from None

    @field_validator("sharding", mode="before")
    @classmethod
    def _rules_or_fsdp(cls, sharding: object) -> object:
        if sharding not in (None, "fsdp", AUTO) and not isinstance(sharding, list):
            raise ValueError("should be a list of {match, spec} rules, or the word fsdp or auto")
        return sharding or []

    @field_validator("mesh")
    @classmethod
    def _sizes(cls, mesh: dict[str, int]) -> dict[str, int]:
        sizes = list(mesh.values())
        if not sizes or sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
            raise ValueError("should give each axis a size of 1 or more, and at most one -1")
        if not all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", axis, re.ASCII) for axis in mesh):
            raise ValueError("should name its axes with letters, digits, '_' and '-'")
        return mesh

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch_size and self.batch_size_per_device:
            raise ValueError("give batch_size or batch_size_per_device, not both")
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        if self.class_weight and self.objective != "classification":
            raise ValueError(f"class_weight is for classification, and not for {self.objective}")
        if self.engine == AUTO and (self.processes > 1 or self.launcher != "local"):
            raise ValueError(
                "engine: auto times the engines as one process on this machine. For several "
                "processes or Slurm, name an engine"
            )
        if self.launcher == "slurm" and self.slurm and self.processes % (self.slurm.nodes or 1):
            raise ValueError("slurm.nodes should divide processes: every node runs as many")
        for key, value in self.model_dump().items():
            if has_credential(str(value)):
                raise ValueError(
                    f"{key} has a URL with a credential, which every run would record. "
                    "Have your code read it from an environment variable"
                )
        for axis in self.batch_axes:
            if axis not in self.mesh:
                raise ValueError(f"batch_axes: {unknown('mesh axis', axis, self.mesh)[:-1]}")
        if len(set(self.batch_axes)) < len(self.batch_axes):
            raise ValueError("batch_axes repeats an axis; name each once")
        if self.sharding == "fsdp" and "data" not in self.mesh:
            raise ValueError("sharding: fsdp splits over the axis 'data'; add it to the mesh")
        return self
