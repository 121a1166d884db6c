"""Resolve an experiment's plan. It allocates nothing."""

from contextlib import suppress
from typing import NamedTuple

from meshrun.config.experiment import AUTO
from meshrun.data.sources.source import Profile
from meshrun.errors import InputError
from meshrun.formats.prepared import PreparedData
from meshrun.hardware.machine import Hardware
from meshrun.models.freezing import matching
from meshrun.planning import warnings
from meshrun.planning.fitting import Fitting
from meshrun.planning.job import Job
from meshrun.planning.layouts import (
    as_the_workers_see,
    asked_layouts,
    fitting_layouts,
    with_an_engine,
)
from meshrun.planning.shapes import Shapes, shapes
from meshrun.planning.tuned import if_tuned
from meshrun.progress import log
from meshrun.sharding.plan import Layout, Plan
from meshrun.versioning.datasets import prepare, quick_profile

_MOST_LOADED = 1 << 30  # bytes of a model's weights, before it is known to fit


class PlannedJob(NamedTuple):
    """All that is settled before a run starts."""

    job: Job  # with an engine, and its data's profile
    hardware: Hardware  # as its workers see it
    plan: Plan


def plan_job(job: Job, hardware: Hardware) -> PlannedJob:
    """The plan that trains here."""
    job = with_an_engine(job, hardware)
    layouts, hardware = fitting_layouts(job, hardware), as_the_workers_see(job, hardware)
    with job.blame():
        model = shapes(job, _MOST_LOADED)
    if model.is_outline:  # its weights are fetched only for a plan that fits
        Fitting(hardware, model).check(*_resolve(job, hardware, layouts, model))
        with job.blame():
            model = shapes(job)
    job, plan = _resolve(job, hardware, layouts, model)
    return PlannedJob(job, hardware, plan)


def too_large(planned: PlannedJob, memory: int | None = None) -> str | None:
    """A warning, if the plan needs more than `memory` bytes a device, or than a device has."""
    job, hardware, plan = planned
    return Fitting(hardware, shapes(job), memory).too_large(job, plan)


def with_profile(job: Job) -> tuple[Job, PreparedData | None]:
    """`job`, ready for planning. Its data is prepared now only if nothing else tells its shape."""
    if job.dataset.profile:
        return job, None
    return job.knowing(Profile.of(data := prepare(job.dataset))), data


def check_and_warn(planned: PlannedJob) -> None:
    """Refuse a plan that cannot fit, and warn of one that is probably not what is meant."""
    job, hardware, plan = planned
    Fitting(hardware, shapes(job)).check(job, plan)
    if plan.reason:
        log.info("%s", plan.reason)
    found = warnings.uncached(job) + warnings.listening(job)
    if job.config.launcher != "slurm":  # whose nodes are unknown
        found += [*warnings.idle(*planned), *filter(None, [too_large(planned)])]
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
    layouts = asked_layouts(job, hardware)
    with job.blame():
        model = shapes(job, most_loaded=0)
    job, resolved = _resolve(job, hardware, layouts, model, memory)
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
    warning = Fitting(hardware, model, memory).too_large(job, resolved)
    return resolved, [*found, warning] if warning else found


def _resolve(
    job: Job, hardware: Hardware, layouts: list[Layout], model: Shapes, memory: int | None = None
) -> tuple[Job, Plan]:
    config = job.config
    with job.blame():
        trainable = [variable.path for variable in model.variables if variable.trainable]
        for at, rule in enumerate(config.optimizer.learning_rate_factors):
            matching(f"optimizer.learning_rate_factors.{at}.match", rule.match, trainable)
        return Fitting(hardware, model, memory).resolved(job, layouts)
