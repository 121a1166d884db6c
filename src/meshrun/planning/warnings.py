"""Warnings about a plan that is valid, but probably not what the user intended."""

from meshrun.engines import ENGINES
from meshrun.hardware.machine import Hardware
from meshrun.planning.job import Job
from meshrun.sharding.plan import Plan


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
