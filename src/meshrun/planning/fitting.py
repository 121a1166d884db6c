"""Fit a plan into the devices' memory: `sharding: auto`, and what to do where it does not fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from meshrun.config.experiment import AUTO, MAX_DEVICES
from meshrun.engines import ENGINES
from meshrun.errors import InputError
from meshrun.hardware.machine import Hardware
from meshrun.planning import memory
from meshrun.planning.job import Job
from meshrun.planning.layouts import asked_layouts, check_sharding
from meshrun.planning.shapes import Shapes
from meshrun.progress import size
from meshrun.sharding import rules
from meshrun.sharding.plan import Layout, Plan

_MOST_TOO_HIGH = 1.25  # an estimate, against what is then measured


def _changed(job: Job, changes: dict[str, Any]) -> Job:
    return replace(job, config=job.config.model_copy(update=changes), asked=job.asked or job.config)


class Fitting:
    def __init__(self, hardware: Hardware, shapes: Shapes, given: int | None = None) -> None:
        """`given` is the bytes of a device, if the user has said so."""
        self._hardware, self._shapes, self._given = hardware, shapes, given

    def resolved(self, job: Job, layouts: list[Layout]) -> tuple[Job, Plan]:
        """The job, with what `sharding: auto` stands for, and its plan."""
        if job.config.sharding != AUTO:
            return job, self._plan(job, layouts)
        plan = self._plan(whole := _changed(job, {"sharding": []}), layouts)
        room, needs = (
            self._room(job, plan),
            f"Replicated, it needs {size(plan.peak_bytes_per_device)}",
        )
        if plan.peak_bytes_per_device <= room.bytes:
            reason = f"replicated, which is fastest, since no weight is gathered. {needs}"
            return whole, replace(plan, reason=f"sharding: auto is {reason}, and {room.words}.")
        if not self._can_shard(job, plan):
            reason = f"replicated, since {job.config.engine} cannot split weights on this mesh"
            if plan.mesh.get("data", 1) == 1:
                reason = "replicated, since the axis data has no devices to split weights over"
            return whole, replace(plan, reason=f"sharding: auto is {reason}.")
        plan = self._plan(split := _changed(job, {"sharding": "fsdp"}), layouts)
        reason = f"fsdp, which needs {size(plan.peak_bytes_per_device)}. {needs}, and {room.words}"
        return split, replace(plan, reason=f"sharding: auto is {reason}.")

    def too_large(self, job: Job, plan: Plan) -> str | None:
        """If it is expected not to fit: what it needs, and what would fit."""
        if plan.peak_bytes_per_device <= (room := self._room(job, plan)).bytes:
            return None
        return (
            f"This plan will not fit. A device needs {plan.memory_summary()}, and {room.words}. "
            + self._remedy(job, plan)
        )

    def check(self, job: Job, plan: Plan) -> None:
        """Unless `device_memory` says what there is, the estimate's error is allowed for."""
        room, margin = self._room(job, plan), 1 if job.config.device_memory else _MOST_TOO_HIGH
        may_refuse = room.is_known and not job.resumes  # which may have trained as it is
        if may_refuse and plan.peak_bytes_per_device > margin * room.bytes:
            with job.blame():
                raise InputError(
                    f"device_memory: {self.too_large(job, plan)} To try it as it is, set "
                    "device_memory to more than it needs."
                )

    def _room(self, job: Job, plan: Plan) -> memory.Room:
        return memory.room(job, self._hardware, plan, self._given)

    def _plan(self, job: Job, layouts: list[Layout]) -> Plan:
        config = job.config
        assert config.sharding != "auto"
        plan = rules.resolve(
            layouts, config.sharding, self._shapes.variables, config.optimizer.slots
        )
        plan = replace(plan, averaged=bool(config.average))
        return replace(plan, memory=memory.parts(job, plan, self._shapes.footprint))

    def _can_shard(self, job: Job, layout: Layout) -> bool:
        with suppress(InputError):
            if layout.mesh.get("data", 1) > 1:
                check_sharding(_changed(job, {"sharding": "fsdp"}).config, layout)
                return True
        return False

    def _remedy(self, job: Job, plan: Plan) -> str:
        for changes in self._choices(job, plan):
            with suppress(InputError):
                other = _changed(job, changes)
                found = self._plan(other, asked_layouts(other, self._hardware, check=False))
                if found.peak_bytes_per_device <= self._room(other, found).bytes:
                    flags = " ".join(f"--set {key}={str(x).lower()}" for key, x in changes.items())
                    return f"With {flags}, it needs {size(found.peak_bytes_per_device)}, and fits."
        return (
            "No sharding makes it fit. Take a smaller model or input, or devices with more memory."
        )

    def _choices(self, job: Job, plan: Plan) -> Iterator[dict[str, Any]]:
        """Changes to the experiment: first those that cost least, and last more devices."""
        config, each = job.config, plan.batch_size // plan.ways(plan.batch_axes)
        fsdp = {"sharding": "fsdp"} if config.sharding != "fsdp" else {}
        split = fsdp if self._can_shard(job, plan) else {}
        remat = {} if config.remat else {"remat": True}
        yield from filter(None, [split, remat, split | remat])
        for count in (n for n in range(plan.accumulate + 1, each + 1) if each % n == 0):
            yield split | remat | {"accumulate": count}
        engine = {} if ENGINES[config.engine].shards_weights else {"engine": "jax"}
        for factor in (1 << n for n in range(1, (MAX_DEVICES // plan.devices).bit_length())):
            more: dict[str, Any] = {"devices": factor * plan.devices, **engine, **fsdp}
            if plan.accelerator == "cpu":
                more["processes"] = factor * plan.processes
            if config.accumulate > 1:
                more["accumulate"] = 1
            if each % factor and not config.batch_size_per_device:
                more["batch_size"] = (each + -each % factor) * plan.ways(plan.batch_axes)
            yield from (more, more | remat)
