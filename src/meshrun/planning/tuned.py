"""What `engine: auto` stands for: the fastest trial, by model, hardware and constraints."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshrun.cache_files import read_cached_json, write_cached_json
from meshrun.config.experiment import AUTO
from meshrun.files import json_sha256
from meshrun.hardware.machine import Hardware
from meshrun.models.code import digests
from meshrun.planning.detection import installed_version
from meshrun.planning.job import Job
from meshrun.planning.layouts import DATA_PARALLEL, as_the_workers_see, best_placed, pinned_down

_FORMAT = 1
_WORK = {
    "model",
    "precision",
    "matmul_precision",
    "accumulate",
    "augment",
    "remat",
    "device_memory",
}
# Results that this process has read, so that another `tune` cannot change one after planning.
_CACHED: dict[Path, dict[str, Any]] = {}


def constraints(job: Job) -> dict[str, Any]:
    """The devices, layout and rewrites that an experiment sets. `engine: auto` keeps them."""
    config = job.config.model_dump(mode="json")
    layout = {key: config[key] for key in DATA_PARALLEL}
    return {
        **({"devices": config["devices"]} if config["devices"] != "auto" else {}),
        **(layout if layout != DATA_PARALLEL else {}),
        **({"rewrites": config["rewrites"]} if "rewrites" in job.config.model_fields_set else {}),
    }


def if_tuned(job: Job, hardware: Hardware) -> Job:
    """`job` with its engine chosen, if that needs no search."""
    if not (best := job.config.engine == AUTO and recall(job, hardware)):
        return job
    chosen = job.varied(pinned_down(job, hardware) | best["settings"])
    return replace(job, config=chosen.config, asked=job.asked or job.config)


def _path(job: Job, hardware: Hardware, wanted: Mapping[str, Any]) -> Path:
    engines = {
        engine: (kind, as_the_workers_see(job.on(engine), hardware).engines[engine].version)
        for engine, kind in best_placed(job, hardware).items()
    }
    facts = [
        job.config.model_dump(mode="json", include=_WORK)
        | ({"average": True} if job.config.average else {}),
        digests(job.code()),
        (job.profile.input_shape, job.profile.classes, job.config.optimizer.name),
        pinned_down(job, hardware)["batch_size"],
        [(device.kind, device.name, device.cores) for device in hardware.devices],
        (engines, installed_version("meshrun"), installed_version("keras")),
        wanted,
        *([job.text.task.to_json()] if job.text else []),
    ]
    return job.workspace.state("tuned") / f"{json_sha256(facts)[:32]}.json"


def recall(job: Job, hardware: Hardware) -> dict[str, Any] | None:
    path = _path(job, hardware, constraints(job))
    if path not in _CACHED and (stored := read_cached_json(path, _FORMAT)):
        _CACHED[path] = stored
    return _CACHED.get(path)


def keep(job: Job, hardware: Hardware, wanted: Mapping[str, Any], **best: Any) -> None:
    _CACHED[path := _path(job, hardware, wanted)] = {"version": _FORMAT, **best}
    write_cached_json(path, _CACHED[path])
