"""`meshrun regress`: did another environment make training slower, or change its losses?"""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from meshrun.config.experiment import AUTO
from meshrun.config.overrides import Overrides, as_mapping
from meshrun.config.workspace import Workspace
from meshrun.data.sources.source import Profile
from meshrun.errors import InputError, MeshrunError
from meshrun.formats.events import Timed
from meshrun.formats.prepared import PreparedData
from meshrun.hardware.machine import Hardware
from meshrun.launch.environment import Environment
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import Job, load
from meshrun.planning.layouts import fitting_layouts, pinned_down
from meshrun.planning.plans import plan_job, with_profile
from meshrun.progress import log
from meshrun.reports import tables
from meshrun.studies import matrix
from meshrun.studies.parent_run import ParentRun
from meshrun.studies.timing import PairedTimer
from meshrun.studies.verification import check_pair
from meshrun.versioning.datasets import prepare

THRESHOLD, BUDGET_SECONDS = 0.05, 600.0
_SIDES = ("baseline", "candidate")
_WORST_FIRST = ("regression", "inconclusive", "ok")
# The relative increase of each cost from which the candidate is marked as worse.
_COSTS = {"compile_seconds": 0.25, "peak_memory_bytes": 0.1, "peak_device_memory_bytes": 0.1}

Round = dict[str, dict[str, float]]  # each side's figures


class NotOkError(MeshrunError):
    """What a flow raises for a verdict other than `ok`."""

    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        summary = "{verdict}: throughput {ratio:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"
        return f"{summary.format_map(self.result)}, losses {self.result['losses']['status']}."


def _environment(side: str, python: str, job: Job) -> Environment:
    try:
        return Environment.of(str(python), job.workspace.home, all_packages=True)
    except InputError as error:
        raise InputError(f"--{side}{str(error).removeprefix('python')}") from None


def _jobs(
    job: Job, hardware: Hardware, pythons: Mapping[str, str], own: Mapping[str, Any]
) -> dict[str, Job]:
    """Each side's job, checked as far as it can be without the data."""
    if AUTO in (job.config.engine, own.get("engine")):
        raise InputError(
            "engine: regress compares one engine's speed. Name it with --set engine=NAME."
        )
    job = job.varied({"python": pythons["baseline"]})
    job = job.varied(pinned_down(job, hardware))
    other = job.varied({"python": pythons["candidate"]}).varied(own)
    if other.dataset.name != job.dataset.name:
        raise InputError("--candidate-set: both sides take the same data. Use --set dataset=NAME.")
    for each in (job, other):
        if each.config.processes > 1 or each.config.launcher != "local":
            raise InputError(
                "regress times one process on this machine. "
                "Add --set processes=1 --set launcher=local."
            )
        fitting_layouts(each, hardware)
    return {"baseline": job, "candidate": other}


def regress(
    experiment: str,
    baseline: str,
    candidate: str,
    *,
    overrides: Overrides = None,
    candidate_overrides: Overrides = None,
    threshold: float = THRESHOLD,
    budget: float = BUDGET_SECONDS,
    workspace: Workspace | None = None,
    tags: Mapping[str, str] = {},
    on_tracked: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Returns what `meshrun regress --json` prints. `budget` is seconds of timing."""
    own = as_mapping(candidate_overrides)
    if not 0 < threshold < 1:
        raise InputError(f"--threshold: should be a share, such as 0.05 for 5%; got {threshold}.")
    if not 0 < budget < math.inf:
        raise InputError(f"--budget: should be a number of seconds above 0; got {budget}.")
    job, hardware = load(experiment, overrides, workspace), detect_hardware()
    if "python" in own or "python" in job.overrides:
        raise InputError("python: --baseline and --candidate name the interpreters. Leave it out.")
    before = _environment("baseline", baseline, job)
    after = _environment("candidate", candidate, job)
    pythons = {"baseline": before.python, "candidate": after.python}
    jobs = _jobs(job, hardware, pythons, own)
    job, data = with_profile(job)
    jobs = {side: each.knowing(Profile.of(data)) if data else each for side, each in jobs.items()}
    plans = {side: plan_job(each, hardware) for side, each in jobs.items()}
    data = data or prepare(job.dataset)
    asked = {**pythons, "candidate_set": own, "threshold": threshold, "budget": budget}
    parent = ParentRun(jobs["baseline"], hardware, "regress", tags)
    with parent.opened({"dataset": job.dataset.name, **asked}, on_tracked):
        with ExitStack() as stack:
            runs = {
                side: stack.enter_context(parent.child(side, plans[side], data)) for side in _SIDES
            }
            losses = _losses(parent, data, hardware, jobs)
            timer = PairedTimer(runs, stack.enter_context(job.workspace.scratch()))
            rounds, seconds = _time(timer, threshold, budget)
            for side, run in runs.items():
                for number, each in enumerate(rounds, 1):
                    run.folder.events.append(Timed(round=number, metrics=each[side]))
        document: dict[str, Any] = _judge(rounds, losses, threshold) | asked
        document |= {"seconds": seconds, "interleaved": timer.interleaved}
        document["packages"] = _differing(before.versions, after.versions)
        metrics = {f"{name}_ratio": each["ratio"] for name, each in document["figures"].items()}
        metrics |= dict(zip(("ratio_low", "ratio_high"), document["interval"], strict=True))
        verdict, text = document["verdict"], tables.regression(document)
        metrics["ratio"] = metrics.pop("images_per_second_ratio")
        parent.conclude(document | {"table": text}, verdict, text, metrics, {"verdict": verdict})
    return parent.result


def _losses(
    parent: ParentRun, data: PreparedData, hardware: Hardware, jobs: Mapping[str, Job]
) -> dict[str, Any]:
    forced = matrix.forced(jobs["baseline"], hardware)
    probes = {side: job.varied(forced) for side, job in jobs.items()}
    # verify's optimizer replaces both sides' own, so keep the ratio of their learning rates.
    ours, theirs = (job.config.optimizer.learning_rate for job in jobs.values())
    if ours and theirs != ours:
        rate = forced["optimizer"]["learning_rate"] * theirs / ours
        probes["candidate"] = probes["candidate"].varied({"optimizer.learning_rate": rate})
    cells = [
        matrix.Cell(f"{side}, losses", {}, job, plan_job(job, hardware))
        for side, job in probes.items()
    ]
    one, other = (
        job.config.model_dump(exclude={"optimizer": {"learning_rate"}}) for job in jobs.values()
    )
    hidden = [key for key in forced if one[key] != other[key]]
    return check_pair(parent, data, *cells) | {"not_compared": hidden}


def _time(timer: PairedTimer, threshold: float, budget: float) -> tuple[list[Round], float]:
    from meshrun.statistics.ratios import estimate

    rounds: list[Round] = []
    started = time.monotonic()
    while True:
        rounds.append(timer.round(len(rounds) + 1))
        ratios, spent = _ratios(rounds, "images_per_second"), time.monotonic() - started
        if len(rounds) == 1:
            log.info("Round 1: the candidate ran at %.3f times the baseline's speed.", ratios[0])
            continue
        so_far = estimate(ratios)
        log.info("Round %d: %.3f; so far %.3f (%.3f to %.3f).", len(rounds), ratios[-1], *so_far)
        no_time = spent + spent / len(rounds) > budget
        if no_time or so_far.verdict(1 - threshold) != "inconclusive":
            return rounds, spent


def _ratios(rounds: list[Round], figure: str) -> list[float]:
    return [each["candidate"][figure] / each["baseline"][figure] for each in _with(figure, rounds)]


def _with(figure: str, rounds: list[Round]) -> list[Round]:
    return [each for each in rounds if all(figure in each[side] for side in _SIDES)]


def _judge(rounds: list[Round], losses: Mapping[str, Any], threshold: float) -> dict[str, Any]:
    from meshrun.statistics.ratios import estimate

    speed = estimate(_ratios(rounds, "images_per_second"))
    costs = {name: _ratios(rounds, name) for name in _COSTS}
    ratios = {"images_per_second": speed}
    if of_tokens := _ratios(rounds, "tokens_per_second"):
        ratios["tokens_per_second"] = estimate(of_tokens)
    ratios |= {name: estimate(each, once=True) for name, each in costs.items() if len(each) > 1}
    by_speed = speed.verdict(1 - threshold)
    by_losses = {"ok": "ok", "disagrees": "regression"}.get(losses["status"], "inconclusive")
    figures = {}
    for name, ratio in ratios.items():
        measured = _with(name, rounds)
        figures[name] = {
            **{side: statistics.geometric_mean(r[side][name] for r in measured) for side in _SIDES},
            "ratio": ratio.value,
            "interval": [ratio.low, ratio.high],
            "worse": ratio.low > 1 + _COSTS[name] if name in _COSTS else by_speed == "regression",
        }
    return {
        "verdict": min(by_speed, by_losses, key=_WORST_FIRST.index),
        "ratio": speed.value,
        "interval": [speed.low, speed.high],
        "throughput_verdict": by_speed,
        "losses": dict(losses),
        "figures": figures,
        "rounds": rounds,
    }


def _differing(baseline: Mapping[str, str], candidate: Mapping[str, str]) -> dict[str, Any]:
    return {
        name: {"baseline": baseline.get(name), "candidate": candidate.get(name)}
        for name in sorted({*baseline, *candidate})
        if baseline.get(name) != candidate.get(name)
    }
