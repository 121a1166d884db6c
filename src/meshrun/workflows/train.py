"""A training run from end to end: experiment → data → plan → run → result."""

from pathlib import Path
from typing import Any

from meshrun.config.overrides import Overrides
from meshrun.config.workspace import Workspace
from meshrun.formats.prepared import PreparedData
from meshrun.formats.run_folder import RunFolder
from meshrun.hardware.machine import Hardware
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import Job, load
from meshrun.planning.layouts import fitting_layouts
from meshrun.planning.plans import PlannedJob, with_profile
from meshrun.progress import log
from meshrun.runs.early import early_worker
from meshrun.runs.locking import check_free
from meshrun.runs.resuming import resumed
from meshrun.runs.starting import open_run
from meshrun.studies.tuning.search import plan_or_tune
from meshrun.versioning.datasets import prepare


def train(
    experiment: str,
    overrides: Overrides = None,
    *,
    out: Path | str | None = None,
    resume: bool = False,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """Prepare if needed, train, evaluate and log. Returns what result.json holds."""
    job = load(experiment, overrides, workspace)
    return train_job(job, Path(out) if out else None, resume=resume)


def train_job(job: Job, out: Path | None, *, resume: bool) -> dict[str, Any]:
    job = _new_or_resumed(job, out, resume)
    hardware = detect_hardware()
    layouts = fitting_layouts(job, hardware)  # a mistake in them should not wait for the data
    with early_worker(job, layouts[0]) as worker:
        job, data = with_profile(job)  # the user's own data is prepared here
        planned = plan_training(job, hardware, data)
        data = data or prepare(job.dataset)  # built-in data is downloaded only for a sound plan
        with open_run(planned, data, out=out) as run:
            run.keep(worker)
            run.train()
            run.evaluate()
    return run.result


def plan_training(job: Job, hardware: Hardware, data: PreparedData | None) -> PlannedJob:
    planned = plan_or_tune(job, hardware, data)
    log.info("Hardware: %s", hardware.summary())
    log.info("Plan: %s", planned.plan.summary())
    return planned


def _new_or_resumed(job: Job, out: Path | None, resume: bool) -> Job:
    if resume and (not out or RunFolder(out).record.exists()):
        return resumed(job, out)
    if out:
        check_free(out)
        if resume:
            log.warning("%s holds no run to resume, so one is started in it.", out)
    return job
