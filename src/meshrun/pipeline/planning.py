"""Resolve an experiment's plan for this hardware. It needs no data and allocates nothing."""

import hashlib
import json
from pathlib import Path

from meshrun import models
from meshrun.errors import InputError
from meshrun.files import write_json
from meshrun.hardware.machine import Hardware
from meshrun.launch.local import run_worker
from meshrun.pipeline.detection import installed_version
from meshrun.pipeline.job import Job
from meshrun.progress import log
from meshrun.sharding import mesh, rules
from meshrun.sharding.plan import Layout, Plan, Variable


def fitting_layouts(job: Job, hardware: Hardware) -> list[Layout]:
    """The part of planning that needs no model, and so answers at once."""
    with job.blame():
        rules.check_axes(job.config.sharding, job.config.mesh)
        accelerator = hardware.choose(job.config.engine, job.config.accelerator)
        devices = hardware.of_kind(accelerator)
        layouts = mesh.layouts(job.config, accelerator, devices[0].cores or len(devices))
        examples = job.dataset.source.split_sizes()["train"]
        if layouts[0].batch_size > examples:
            key = "batch_size_per_device" if job.config.batch_size_per_device else "batch_size"
            raise InputError(
                f"{key}: a batch of {layouts[0].batch_size:,} is larger than the {examples:,} "
                f"training examples of {job.dataset.name}. Lower it."
            )
    return layouts


def plan(job: Job, hardware: Hardware) -> Plan:
    layouts = fitting_layouts(job, hardware)
    with job.blame():
        resolved = rules.resolve(
            layouts, job.config.sharding, _variables(job), job.config.optimizer.slots
        )
    unusable = hardware.engines[job.config.engine].unusable
    for kind in sorted({device.kind for device in hardware.devices} - {"cpu"}):
        idle = len(hardware.of_kind(kind)) - (kind == resolved.accelerator) * resolved.devices
        if idle > 0:
            why = unusable.get(kind, "see the keys accelerator and devices")
            log.warning("This plan leaves %d %s idle: %s.", idle, kind.upper(), why)
    return resolved


def _variables(job: Job) -> list[Variable]:
    """Only Keras knows the shapes, and it takes seconds to load, so its answer is kept."""
    outline = job.dataset.source.outline()
    question = {
        "model": job.config.model,
        "image_shape": outline.image_shape,
        "classes": len(outline.classes),
    }
    digest = hashlib.sha256(json.dumps([question, installed_version("keras")]).encode())
    for source in sorted(Path(models.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    cached = job.workspace.state("shapes") / f"{digest.hexdigest()}.json"
    if not cached.exists():
        answer = run_worker("describe", question, engine=job.config.engine, accelerator="cpu")
        write_json(cached, answer)
    return [Variable(**variable) for variable in json.loads(cached.read_bytes())]
