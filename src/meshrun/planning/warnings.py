"""Warnings about a plan that is valid, but probably not what the user intended."""

import math

from meshrun.engines import ENGINES
from meshrun.hardware.machine import Hardware
from meshrun.planning.job import Job
from meshrun.planning.shapes import shapes
from meshrun.progress import size
from meshrun.sharding.plan import Plan

_ASSUMED_BYTES = 16 * 2**30  # a TPU v5e's, or a T4's


def idle(job: Job, hardware: Hardware, plan: Plan) -> list[str]:
    engine, found = job.config.engine, []
    for kind in sorted({device.kind for device in hardware.devices} - {"cpu"}):
        count = len(hardware.of_kind(kind)) - (kind == plan.accelerator) * plan.devices
        if count <= 0:
            continue
        why = "See the keys accelerator and devices."
        if obstacle := hardware.engines[engine].unusable.get(kind):
            able = [name for name, support in hardware.engines.items() if kind in support.usable]
            others = f" {' and '.join(able)} can." if able else ""
            why = f"{engine} cannot use one: {obstacle}.{others}"
        devices = f"{count} {kind.upper()} device{'s' * (count > 1)}"
        found.append(f"This plan leaves {devices} idle. {why}")
    return found


def uncached(job: Job) -> list[str]:
    config, cost = job.config, "Each epoch takes as long as computing them all."
    if job.text:  # its features are never cached
        return []
    if config.model.get("freeze") and config.augment:
        return [
            "With augment, the frozen layers see new images at every step, so their features "
            f"cannot be cached. {cost}"
        ]
    if config.model.get("freeze") and config.processes > 1:
        return [f"With several processes, the frozen layers' features are not cached. {cost}"]
    return []


def listening(job: Job) -> list[str]:
    warning = (
        f"{job.config.engine}'s processes listen on every network interface, with no password, "
        "and it has no switch for that. Use a firewall, or a network namespace."
    )
    return [warning] * (job.config.processes > 1 and ENGINES[job.config.engine].listens_everywhere)


def memory(job: Job, hardware: Hardware, plan: Plan, given: int | None = None) -> list[str]:
    """Warn if the plan needs more than `given` bytes per device, or than the devices have."""
    gradients = sum(math.prod(v.shard_shape) * v.itemsize for v in plan.variables if v.trainable)
    by_length = job.text and len(job.text.task.lengths) > 1 and plan.accelerator == "cpu"
    gradients *= 2 if plan.accumulate > 1 or by_length else 1  # with their sums
    example = shapes(job).activation_bytes + math.prod(job.profile.input_shape)
    batch = example * plan.batch_at_once // plan.ways(plan.batch_axes)
    needed = plan.bytes_per_device + gradients + batch

    known = [d.memory_bytes for d in hardware.of_kind(plan.accelerator) if d.memory_bytes]
    if given or (known and plan.accelerator != "cpu"):
        room = given or min(known)
        against = f"a device has {size(room)}"
    elif known:
        here = plan.devices // (plan.processes if job.config.launcher == "join" else 1)
        room = known[0] // here
        shared = f", or {size(room)} for each of {here} virtual devices" * (here > 1)
        against = f"this machine has {size(known[0])}{shared}"
    else:
        room = _ASSUMED_BYTES
        against = (
            f"a device is taken to have {size(room)} (`meshrun plan --device-memory` sets that)"
        )
    if needed <= room:
        return []
    remedy = (
        "Lower the batch, or raise accumulate."
        if batch > needed / 2
        else "Split the weights over more devices."
    )
    return [
        f"This plan will not fit. A device needs at least {size(needed)} "
        f"({size(plan.bytes_per_device)} of state, {size(gradients)} of gradients and "
        f"{size(batch)} for its examples), and {against}. {remedy}"
    ]
