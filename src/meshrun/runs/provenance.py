"""Make a run's record, from the job and from this machine."""

import getpass
import platform
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace

from meshrun.config.workspace import Workspace
from meshrun.errors import MeshrunError
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import DataRecord, Git, HardwareRecord, Record
from meshrun.hardware.machine import Hardware
from meshrun.planning.detection import installed_version
from meshrun.planning.job import Job
from meshrun.planning.plans import PlannedJob
from meshrun.sharding.mesh import replicas
from meshrun.versioning.git import git

_PACKAGES = ("meshrun", "keras", "jax", "jaxlib", "numpy", "mlflow", "prefect", "dvc")


def describe_run(planned: PlannedJob, data: PreparedData, tags: Mapping[str, str]) -> Record:
    job, hardware, plan = planned
    config = job.config
    resolved: dict[str, object] = {
        "python": config.python_for(config.engine),
        "accelerator": plan.accelerator,
        "devices": plan.devices,
        "mesh": plan.mesh,
        "batch_size": plan.batch_size,
        "batch_size_per_device": plan.batch_size // plan.ways(plan.batch_axes),
        "schedule": config.schedule.on(replicas(config, plan)).model_dump(),
    }
    if config.sharding == "auto":
        resolved["sharding"] = [] if all(v.replicated for v in plan.variables) else "fsdp"
    stem = f"{job.name}-on-{job.dataset.name}" if "dataset" in job.overrides else job.name
    record = describe_origin(job, stem, hardware, tags)
    versions = {name: each for name, each in job.environment().versions.items() if name != "pip"}
    facts, text = data.to_json() | {"recipe": data.manifest["recipe"]}, job.text
    if text:
        rows = {name: len(text.tokens.rows(name, text.task.context)) for name in facts["splits"]}
        facts |= {"splits": rows, "classes": [] if text.task.is_language_model else data.classes}
        resolved |= {"objective": config.objective, "context": text.task.context}
    return replace(
        record,
        text=text.task if text else None,
        experiment=config.model_dump(mode="json") | resolved,
        asked=(job.asked or config).model_dump(mode="json"),
        data=DataRecord.from_json(facts),
        packages=record.packages | versions,
    )


def describe_origin(job: Job, stem: str, hardware: Hardware, tags: Mapping[str, str]) -> Record:
    """The part of a record that a study has too. Its name starts with `stem`."""
    identity = uuid.uuid4().hex
    versions = {name: installed_version(name) for name in _PACKAGES}
    return Record(
        id=identity,
        name=f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{identity[:4]}",
        created=time.time(),
        experiment_name=job.name,
        hardware=HardwareRecord(**hardware.to_json(), summary=hardware.summary()),
        platform=platform.platform(),
        packages={"python": platform.python_version(), **versions},
        git=_git(job.workspace),
        user=_user(),
        tags=dict(tags),
        experiment={},
        pretrained_sha256=None,
    )


def _git(workspace: Workspace) -> Git:
    if workspace.revision:
        return Git(commit=workspace.revision.commit, dirty=False)
    try:
        # dvc.lock and the metrics are what a run writes, not what it is made from.
        status = ("status", "--porcelain", "-uno", "--", ".", ":!dvc.lock", ":!outputs")
        changes = git(workspace.root, *status, GIT_OPTIONAL_LOCKS="0")
        return Git(commit=git(workspace.root, "rev-parse", "HEAD"), dirty=bool(changes))
    except (OSError, MeshrunError):
        return Git(commit=None, dirty=None)


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None
