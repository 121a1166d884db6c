"""run.json: what was asked for, and the data, machine and code that it ran on."""

import getpass
import platform
import subprocess
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshrun.data.prepared import PreparedData
from meshrun.hardware.machine import Hardware
from meshrun.pipeline.detection import installed_version
from meshrun.pipeline.job import Job
from meshrun.sharding.plan import Plan
from meshrun.training.run_folder import FORMAT

_PACKAGES = ("meshrun", "keras", "jax", "jaxlib", "numpy", "mlflow", "prefect", "dvc")


def describe_run(
    job: Job, data: PreparedData, hardware: Hardware, plan: Plan, tags: Mapping[str, str]
) -> dict[str, Any]:
    identity = uuid.uuid4().hex
    on = f"-on-{job.dataset.name}" if "dataset" in job.overrides else ""
    resolved = {
        "accelerator": plan.accelerator,
        "devices": plan.devices,
        "mesh": plan.mesh,
        "batch_size": plan.batch_size,
        "batch_size_per_device": plan.batch_size // plan.ways(plan.batch_axes),
    }
    versions = {name: installed_version(name) for name in _PACKAGES}
    return {
        "version": FORMAT,
        "id": identity,
        "name": f"{job.name}{on}-{time.strftime('%Y%m%d-%H%M%S')}-{identity[:4]}",
        "created": time.time(),
        "experiment_name": job.name,
        "experiment": job.config.model_dump(mode="json") | resolved,
        "data": {key: value for key, value in data.to_json().items() if key != "path"}
        | {"recipe": data.manifest["recipe"]},
        "hardware": hardware.to_json() | {"summary": hardware.summary()},
        "platform": platform.platform(),
        "packages": {"python": platform.python_version()} | versions,
        "git": _git(job.workspace.root),
        "user": _user(),
        "tags": dict(tags),
    }


def _git(root: Path) -> dict[str, Any]:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.DEVNULL)

    try:
        # dvc.lock and the metrics are what a run writes, not what it is made from.
        changes = git("status", "--porcelain", "-uno", "--", ".", ":!dvc.lock", ":!outputs")
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(changes)}
    except (OSError, subprocess.CalledProcessError):
        return {"commit": None, "dirty": None}


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None
