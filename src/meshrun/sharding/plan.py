"""A resolved plan: where every variable and every batch lives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from meshrun.progress import aligned, size

FORMAT = 1
# Sharded weights of up to so many bytes are gathered together, which is faster than by block.
GATHERED_AT_ONCE = 32 << 20

# One entry a dimension: the mesh axis or axes that split it, or None to leave it unsplit.
Spec = Sequence[str | Sequence[str] | None]


def axes_of(entry: str | Sequence[str] | None) -> list[str]:
    return [entry] if isinstance(entry, str) else list(entry or [])


@dataclass(frozen=True)
class Layout:
    """The devices, their mesh, and the batch that is spread over it."""

    accelerator: str
    mesh: dict[str, int]
    batch_axes: list[str]
    batch_size: int
    processes: int = field(default=1, kw_only=True)  # they share the devices equally
    accumulate: int = field(default=1, kw_only=True)  # the microbatches of a batch

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def batch_at_once(self) -> int:
        """The size of a microbatch."""
        return self.batch_size // self.accumulate

    @property
    def batch_spec(self) -> Spec:
        """For every field of a batch, and for outputs: only the first dimension is split."""
        return [self.batch_axes or None]

    def ways(self, entry: str | Sequence[str] | None) -> int:
        """Into how many parts an entry of a spec cuts its dimension."""
        return math.prod(self.mesh[axis] for axis in axes_of(entry))


@dataclass(frozen=True)
class Variable:
    path: str
    shape: list[int]
    itemsize: int
    trainable: bool


@dataclass(frozen=True)
class PlacedVariable(Variable):
    spec: Spec
    shard_shape: list[int]

    @property
    def replicated(self) -> bool:
        return self.shard_shape == self.shape


def is_averaged(shape: Sequence[int], trainable: bool) -> bool:
    """Under `average`. Running statistics are vectors, and frozen matrices need no second copy."""
    return trainable or len(shape) == 1


@dataclass(frozen=True)
class Plan(Layout):
    variables: list[PlacedVariable]
    optimizer_slots: int  # arrays kept for each trainable variable, sharded as it is
    averaged: bool = False  # an average of the weights is kept too
    # The bytes of weights, optimizer, gradients, activations and runtime at a device's fullest.
    memory: dict[str, int] = field(default_factory=dict, compare=False)
    reason: str | None = field(default=None, compare=False)  # for what `sharding: auto` chose

    def bytes_of(self, variable: PlacedVariable) -> int:
        copies = 1 + self.optimizer_slots * variable.trainable
        copies += self.averaged and is_averaged(variable.shape, variable.trainable)
        return math.prod(variable.shard_shape) * variable.itemsize * copies

    @property
    def bytes_per_device(self) -> int:
        return sum(map(self.bytes_of, self.variables))

    @property
    def peak_bytes_per_device(self) -> int:
        """An estimate. It is 0 in the plan of an earlier release's run."""
        return sum(self.memory.values())

    def memory_summary(self) -> str:
        parts = ", ".join(f"{name} {size(count)}" for name, count in self.memory.items())
        return f"about {size(self.peak_bytes_per_device)} ({parts})"

    def to_json(self) -> dict[str, Any]:
        derived = {"devices": self.devices, "bytes_per_device": self.bytes_per_device}
        derived["peak_bytes_per_device"] = self.peak_bytes_per_device
        return {"version": FORMAT, **derived, **asdict(self)}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Plan":
        fields = {name: document[name] for name in cls.__dataclass_fields__ if name in document}
        fields["variables"] = [PlacedVariable(**variable) for variable in fields["variables"]]
        return cls(**fields)

    def summary(self) -> str:
        return (
            f"{self.devices} {self.accelerator.upper()} device{'s' * (self.devices > 1)}"
            f"{f' in {self.processes} processes' * (self.processes > 1)}, "
            f"mesh {format_mesh(self.mesh)}, batch {self.batch_size} "
            f"({self.batch_size // self.ways(self.batch_axes)} a device"
            f"{f', in {self.accumulate} microbatches' * (self.accumulate > 1)}), "
            f"{size(self.bytes_per_device)} of state a device"
        )

    def __str__(self) -> str:
        rows = [("variable", "shape", "spec", "shard", "with slots")] + [
            (
                variable.path,
                format_shape(variable.shape),
                format_spec(variable.spec) if any(variable.spec) else "replicated",
                format_shape(variable.shard_shape),
                size(self.bytes_of(variable)),
            )
            for variable in self.variables
        ]
        table = "\n  ".join([f"Plan: {self.summary()}", *aligned(rows)])
        peak = self.memory and f"At its fullest, a device holds {self.memory_summary()}."
        return "\n".join(str(line) for line in (table, peak, self.reason) if line)


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_mesh(mesh: Mapping[str, int]) -> str:
    return "{" + ", ".join(f"{axis}: {count}" for axis, count in mesh.items()) + "}"


def format_spec(spec: Spec) -> str:
    return "[" + ", ".join("+".join(axes_of(entry)) or "null" for entry in spec) + "]"
