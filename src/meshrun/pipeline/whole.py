"""Every step in order, without Prefect."""

from pathlib import Path
from typing import Any

from meshrun.config.overrides import Overrides
from meshrun.config.workspace import Workspace
from meshrun.data.sources.source import Profile
from meshrun.hardware.machine import Hardware
from meshrun.pipeline.data import prepare
from meshrun.pipeline.detection import detect_hardware
from meshrun.pipeline.job import Job, load
from meshrun.pipeline.lifecycle import check_free
from meshrun.pipeline.planning import fitting_layouts, plan
from meshrun.pipeline.run import start_run
from meshrun.progress import log
from meshrun.sharding.plan import Plan


def train(
    experiment: str,
    overrides: Overrides = None,
    *,
    out: Path | str | None = None,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """Prepare if needed, train, evaluate and log. Returns what result.json holds."""
    job = load(experiment, overrides, workspace)
    folder = Path(out) if out else None
    if folder:
        check_free(folder)
    # The plan comes first where it can: a mistake in it should not wait for a download.
    data = None
    if not job.dataset.profile:
        fitting_layouts(job, detect_hardware())
        job = job.knowing(Profile.of(data := prepare(job.dataset)))
    hardware, resolved = plan_here(job)
    with start_run(job, data or prepare(job.dataset), hardware, resolved, out=folder) as run:
        run.train()
        run.evaluate()
    return run.result


def plan_here(job: Job) -> tuple[Hardware, Plan]:
    hardware = detect_hardware()
    resolved = plan(job, hardware)
    log.info("Hardware: %s", hardware.summary())
    log.info("Plan: %s", resolved.summary())
    return hardware, resolved
