"""Resolve an experiment's plan. It allocates nothing."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from meshrun.config.experiment import AUTO
from meshrun.data.sources.source import Profile
from meshrun.errors import InputError
from meshrun.formats.prepared import PreparedData
from meshrun.hardware.machine import Hardware
from meshrun.models.freezing import matching
from meshrun.planning import warnings
from meshrun.planning.job import Job
from meshrun.planning.layouts import (
    as_the_workers_see,
    asked_layouts,
    fitting_layouts,
    with_an_engine,
)
from meshrun.planning.shapes import shapes
from meshrun.planning.tuned import if_tuned
from meshrun.progress import log
from meshrun.sharding import rules
from meshrun.sharding.plan import Layout, Plan
from meshrun.versioning.datasets import prepare, quick_profile


class PlannedJob(NamedTuple):
    """All that is settled before a run starts."""

    job: Job  # with an engine, and its data's profile
    hardware: Hardware  # as its workers see it
    plan: Plan


def plan_job(job: Job, hardware: Hardware) -> PlannedJob:
    """The plan that trains here."""
    job = with_an_engine(job, hardware)
    plan = _resolve(job, fitting_layouts(job, hardware))
    return PlannedJob(job, as_the_workers_see(job, hardware), plan)


def with_profile(job: Job) -> tuple[Job, PreparedData | None]:
    """`job`, ready for planning. Its data is prepared now only if nothing else tells its shape."""
    if job.dataset.profile:
        return job, None
    return job.knowing(Profile.of(data := prepare(job.dataset))), data


def log_warnings(planned: PlannedJob) -> None:
    found = warnings.uncached(planned.job) + warnings.listening(planned.job)
    if planned.job.config.launcher != "slurm":  # whose nodes are unknown
        found += warnings.idle(*planned) + warnings.memory(*planned)
    for warning in found:
        log.warning("%s", warning)


def preview(job: Job, hardware: Hardware, memory: int | None = None) -> tuple[Plan, list[str]]:
    """The plan for the devices that `job` asks for, here or not, and its warnings.

    `memory` is the bytes of each of those devices.
    """
    asked = job = job.knowing(quick_profile(job.dataset))
    with suppress(InputError):  # it may be for another machine
        asked = if_tuned(job, hardware)
    job = with_an_engine(asked, hardware)
    resolved = _resolve(job, asked_layouts(job, hardware))
    try:
        fitting_layouts(job, hardware)
    except InputError as error:
        found = [f"This machine cannot train this plan: {error}"]
    else:
        found = warnings.idle(job, as_the_workers_see(job, hardware), resolved)
    if asked.config.engine == AUTO:
        found.append(
            f"engine: auto has not chosen yet, so this is the plan for {job.config.engine}. "
            "`meshrun tune` chooses, as does the first run."
        )
    return resolved, found + warnings.memory(job, hardware, resolved, memory)


def _resolve(job: Job, layouts: list[Layout]) -> Plan:
    config = job.config
    with job.blame():
        variables = shapes(job).variables
        trainable = [variable.path for variable in variables if variable.trainable]
        for at, rule in enumerate(config.optimizer.learning_rate_factors):
            matching(f"optimizer.learning_rate_factors.{at}.match", rule.match, trainable)
        plan = rules.resolve(layouts, config.sharding, variables, config.optimizer.slots)
    return replace(plan, averaged=bool(config.average))
