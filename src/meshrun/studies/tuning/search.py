"""`meshrun tune`, and the brief search of `engine: auto`."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.config.experiment import AUTO
from meshrun.config.grid import format_value
from meshrun.config.overrides import Overrides
from meshrun.config.workspace import Workspace
from meshrun.data.sources.source import Profile
from meshrun.engines import ENGINES
from meshrun.errors import InputError, MeshrunError, unknown
from meshrun.formats.prepared import PreparedData
from meshrun.hardware.machine import Hardware
from meshrun.planning import tuned
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import Job, load
from meshrun.planning.layouts import as_the_workers_see, best_placed, fitting_layouts, pinned_down
from meshrun.planning.plans import PlannedJob, check_and_warn, plan_job, with_profile
from meshrun.planning.tuned import constraints
from meshrun.progress import log
from meshrun.reports import tables
from meshrun.studies.parent_run import ParentRun
from meshrun.studies.tuning.candidates import Candidate, as_written, candidates
from meshrun.studies.tuning.ranking import Outcome, Ranking
from meshrun.versioning.datasets import prepare

BUDGET_SECONDS, _BRIEF_SECONDS = 300, 60
_HERE = {"processes": 1, "launcher": "local"}


def tune(
    experiment: str,
    overrides: Overrides = None,
    *,
    budget: float = BUDGET_SECONDS,
    engines: Sequence[str] = (),
    device_memory: int | None = None,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """Returns what `meshrun tune --json` prints. Its `best` is None if no trial finished."""
    if not 0 < budget < math.inf:
        raise InputError(f"--budget: should be a number of seconds above 0; got {budget}.")
    for name in set(engines) - ENGINES.keys():
        raise InputError(f"--engines: {unknown('engine', name, ENGINES)}")
    asked, hardware = load(experiment, overrides, workspace), detect_hardware()
    able = best_placed(asked, hardware)
    for name in engines:
        seen = as_the_workers_see(asked.on(name), hardware)
        with asked.blame():
            seen.choose(name, next(iter(able.values())))
    asked, data = with_profile(asked)
    pins = pinned_down(asked, hardware) | _HERE
    job = asked.varied(pins)
    if not (found := candidates(job, hardware, [e for e in able if e in (engines or able)])):
        plan_job(job.varied({"engine": [*engines, *able][0]}), hardware)  # raises with the reason
        raise InputError("there is nothing to try: no engine can run this experiment here.")
    config = asked.config.model_dump(mode="json")
    lines = {key: value for key, value in pins.items() if value != config[key]}
    data = data or prepare(job.dataset)
    result, outcomes = _search(job, hardware, data, found, budget, device_memory, lines)
    # `engine: auto` must not mistake a restricted search for a full one.
    if not engines and not device_memory:
        _keep_results(job, hardware, outcomes, result["run_dir"])
    return result


def plan_or_tune(job: Job, hardware: Hardware, data: PreparedData | None) -> PlannedJob:
    """Plan `job`, and log its warnings. `engine: auto` is settled first, by a search if need be."""
    job = job.knowing(Profile.of(data)) if data else job
    if job.config.engine == AUTO:
        fitting_layouts(job, hardware)
        best = tuned.recall(job, hardware) or _search_briefly(
            job, hardware, data or prepare(job.dataset)
        )
        speed = f"{tables.speed_of(best)} in {best['run_dir']}"
        log.info("engine: auto chose %s, which took %s.", best["name"], speed)
        job = tuned.if_tuned(job, hardware)
    check_and_warn(planned := plan_job(job, hardware))
    return planned


def _search_briefly(job: Job, hardware: Hardware, data: PreparedData) -> dict[str, Any]:
    """Try each engine on the experiment as it is written. Returns the fastest one's saved entry."""
    pinned = job.varied(pinned_down(job, hardware))
    if not (found := as_written(pinned, hardware)):
        plan_job(job, hardware)  # raises with the reason
    log.info("engine: auto has no result for this model and hardware, so it tunes briefly.")
    result, outcomes = _search(pinned, hardware, data, found, _BRIEF_SECONDS, None, {}, each=True)
    _keep(job, hardware, constraints(job), outcomes, result["run_dir"])
    if not (best := tuned.recall(job, hardware)):
        raise MeshrunError(f"engine: auto found no engine that works.\n{result['table']}")
    return best


def _search(
    job: Job,
    hardware: Hardware,
    data: PreparedData,
    found: list[Candidate],
    budget: float,
    memory: int | None,
    lines: Mapping[str, Any],
    each: bool = False,
) -> tuple[dict[str, Any], list[Outcome]]:
    """`budget` is seconds for all trials. With `each`, it is for every trial, or three times the
    leader's time if that is more; until one trial has finished, there is no limit."""
    parent = ParentRun(job, hardware, "tune", {})
    shared = {"dataset": job.dataset.name, "model": job.config.model, "budget": budget}
    with parent.opened(shared | {"batch_size": job.config.batch_size}):
        started, left = time.monotonic(), list(found)
        with Ranking(parent, data, memory) as ranking:
            while left:
                left.remove(candidate := _most_promising(left, ranking.outcomes))
                now, deadline = time.monotonic(), started + budget
                if each:
                    leader = ranking.leader
                    deadline = now + max(budget, 3 * leader.seconds) if leader else math.inf
                ranking.attempt(candidate, deadline)
                ranking.outcomes[-1].seconds = time.monotonic() - now
            seconds = time.monotonic() - started
        best = ranking.leader
        outcomes = sorted(ranking.outcomes, key=lambda one: (one is not best, -one.score))
        settings = best and best.candidate.settings | dict(lines)
        document = {
            "best": settings,
            "lines": settings and [_line(*pair) for pair in settings.items()],
            "budget": budget,
            "seconds": seconds,
            "variants": [one.to_json(outcomes[0].score) for one in outcomes],
        }
        text, heading = tables.tuning(job.name, document), best.candidate.name if best else "none"
        metrics = best.figures if best else {}
        parent.conclude(document | {"table": text}, "Trials", text, metrics, {"fastest": heading})
    return parent.result, outcomes


def _line(key: str, value: object) -> str:
    """A rule's pattern may need its quotes."""
    return f"{key}: {json.dumps(value) if key == 'sharding' else format_value(value)}"


def _most_promising(left: list[Candidate], outcomes: list[Outcome]) -> Candidate:
    """Each engine's first choice; then the other settings of the fastest engine so far."""
    scores = {
        o.candidate.settings["engine"]: o.score for o in sorted(outcomes, key=lambda o: o.score)
    }
    return min(left, key=lambda c: (not c.leading, -scores.get(c.settings["engine"], 0)))


def _keep_results(job: Job, hardware: Hardware, outcomes: list[Outcome], run_dir: str) -> None:
    """Save the best with and without this experiment's constraints, if every engine had time."""
    usual = [each for each in outcomes if each.candidate.leading]
    written = {each.name for each in as_written(job, hardware)}
    own = [each for each in outcomes if each.candidate.name in written]
    for wanted, needed in [({}, usual), (constraints(job), own)]:
        if not any(each.status in ("not tried", "out of time") for each in needed):
            _keep(job, hardware, wanted, outcomes, run_dir)


def _keep(
    job: Job, hardware: Hardware, wanted: Mapping[str, Any], outcomes: list[Outcome], run_dir: str
) -> None:
    for each in outcomes:
        if each.score and wanted.items() <= each.candidate.settings.items():
            best = {"name": each.candidate.name, "settings": each.candidate.settings}
            return tuned.keep(job, hardware, wanted, **best, **each.figures, run_dir=run_dir)
