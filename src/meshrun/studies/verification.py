"""`meshrun verify`: run an experiment on every engine and plan, and judge whether they agree."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from meshrun.config.grid import format_value
from meshrun.config.overrides import Overrides
from meshrun.config.workspace import Workspace
from meshrun.errors import MeshrunError
from meshrun.formats.events import Judged
from meshrun.formats.prepared import PreparedData
from meshrun.formats.result import Result
from meshrun.formats.run_folder import RunFolder
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import load
from meshrun.planning.plans import with_profile
from meshrun.planning.warnings import listening
from meshrun.progress import log
from meshrun.reports import tables
from meshrun.runs.lifecycle import reason_for
from meshrun.studies import agreement, matrix
from meshrun.studies.agreement import Judgement, Trace
from meshrun.studies.matrix import Cell
from meshrun.studies.parent_run import ParentRun
from meshrun.versioning.datasets import prepare

# A nudge moves the initial weights by one ulp. Whether that flips a ReLU is chance, so a
# disagreement that a flip might explain is given several.
_MOST_NUDGES = 12


@dataclass
class _Outcome:
    cell: Cell
    judgement: Judgement
    folder: RunFolder | None = None
    trace: Trace | None = None
    result: Result | None = None
    losses: list[float] = field(default_factory=list)  # their differences from the reference's

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.cell.name,
            "settings": self.cell.settings,
            "status": self.judgement.status,
            "reason": self.judgement.reason,
            "result": self.result and self.result.to_json(),
            "max_difference": max(self.losses, default=None),
            "first_loss_difference": next(iter(self.losses), None),
            "first_layer": self.judgement.layer,
        }


def verify(
    experiment: str,
    overrides: Overrides = None,
    *,
    engines: Sequence[str] = (),
    devices: Sequence[int] = (),
    plans: Sequence[str] = (),
    processes: Sequence[int] = (),
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """Returns what `meshrun verify --json` prints. An empty choice means the whole matrix."""
    choice = matrix.Choice(engines, devices, plans, processes)
    job, hardware = load(experiment, overrides, workspace), detect_hardware()
    job, data = with_profile(job)
    forced = matrix.forced(job, hardware)
    cells = matrix.cells(job.varied(forced), hardware, choice)
    if any(cell.plan and listening(cell.job) for cell in cells):
        log.warning("%s", next(w for cell in cells for w in listening(cell.job)))
    log.info(
        "Whatever the experiment says, every run takes %d steps at a constant rate, with the "
        "optimizer %s, on a global batch of %d, in float32, with full matmuls.",
        forced["stop_at_step"],
        format_value(forced["optimizer"]),
        forced["batch_size"],
    )
    data, parent = data or prepare(job.dataset), ParentRun(job, hardware, "verify", {})
    with parent.opened({"dataset": job.dataset.name, "model": job.config.model, **forced}):
        outcomes = _run_cells(parent, data, cells)
        nudged = _judge_with_nudges(parent, data, outcomes)
        _check_repeats(outcomes)
        verdict, conclusion = _verdict(outcomes, nudged)
        document = {
            "verdict": verdict,
            "conclusion": conclusion,
            "forced": forced,
            "limits": agreement.LIMITS,
            "reference": cells[0].name,
            "variants": [outcome.to_json() for outcome in outcomes],
            "sensitivity": [outcome.to_json() for outcome in nudged],
        }
        for outcome in (*outcomes, *nudged):
            if outcome.folder and outcome.losses:
                status, reason, _ = outcome.judgement
                tags, metrics = {"verdict": status}, _metrics([outcome])
                parent.annotate(
                    outcome.folder,
                    Judged(heading=status, text=reason, metrics=metrics, tags=tags, view=None),
                )
        text = tables.verification(document)
        parent.conclude(document, verdict, text, _metrics(outcomes), {"verdict": verdict})
    return parent.result


def check_pair(
    parent: ParentRun, data: PreparedData, reference: Cell, other: Cell
) -> dict[str, Any]:
    """verify's check on two cells. If they agree, it skips the runs that measure sensitivity."""
    first, outcome = outcomes = _run_cells(parent, data, [reference, other])
    assert first.trace
    traces = [each.trace for each in outcomes if each.trace]
    if any(agreement.judge(first.trace, trace, []).status != "ok" for trace in traces):
        _judge_with_nudges(parent, data, outcomes)
    status, reason, _ = outcome.judgement
    if status == "failed":
        if not re.search("became (NaN|infinite)", reason or ""):
            raise MeshrunError(f"{other.name} failed: {reason}")
        status = "disagrees"
    return {"status": status, "reason": reason, "max_difference": max(outcome.losses, default=None)}


def _run_cells(parent: ParentRun, data: PreparedData, cells: list[Cell]) -> list[_Outcome]:
    """The first cell is the reference, which must finish."""
    first = _run(parent, data, cells[0], None)
    if first.trace is None:
        raise MeshrunError(f"the reference ({cells[0].name}) failed: {first.judgement.reason}")
    log.info("1 of %d: %s: the reference", len(cells), cells[0].name)
    outcomes = [first]
    for number, cell in enumerate(cells[1:], 2):
        outcomes.append(each := _run(parent, data, cell, first.trace))
        summary = f"differs by {max(each.losses):.1e}" if each.losses else each.judgement.status
        log.info("%d of %d: %s: %s", number, len(cells), cell.name, summary)
    return outcomes


def _judge_with_nudges(
    parent: ParentRun, data: PreparedData, outcomes: list[_Outcome]
) -> list[_Outcome]:
    """Judge `outcomes` by reruns of the reference from weights one ulp away. Returns those."""
    reference, nudged = outcomes[0].trace, list[_Outcome]()
    assert reference
    for nudge in range(1, _MOST_NUDGES + 1):
        cell = replace(outcomes[0].cell, name=f"one ulp away, try {nudge}")
        nudged.append(outcome := _run(parent, data, cell, reference, nudge))
        traces = [each.trace for each in nudged if each.trace]
        if outcome.trace and agreement.judge(reference, outcome.trace, []).status != "ok":
            outcome.judgement = Judgement("too sensitive")
        log.info("The reference from weights one ulp away: %s", outcome.judgement.status)
        doubtful = False
        for each in outcomes:
            if each.trace:
                each.judgement = agreement.judge(reference, each.trace, traces)
                if each.judgement.status == "disagrees":
                    doubtful |= not agreement.certain_faults(reference, each.trace, traces)
        if outcome.judgement.status != "ok" or not doubtful:
            break
    return nudged


def _check_repeats(outcomes: list[_Outcome]) -> None:
    hashes = {each.cell.name: each.result.weights_sha256 for each in outcomes if each.result}
    for each in outcomes:
        first = hashes.get(each.cell.repeats or "")
        differs = first and each.result and each.result.weights_sha256 != first
        if differs and each.judgement.status != "disagrees":
            reason = "the same configuration, run twice on a CPU, gave another weights_sha256."
            each.judgement = Judgement("disagrees", reason)


def _run(
    parent: ParentRun, data: PreparedData, cell: Cell, reference: Trace | None, nudge: int = 0
) -> _Outcome:
    if cell.planned is None:
        return _Outcome(cell, Judgement("skipped", cell.obstacle))
    try:
        with parent.child(cell.name, cell.planned, data) as run:
            run.probe(nudge)
    except MeshrunError as error:
        return _Outcome(cell, Judgement("failed", reason_for(error)))
    trace = Trace.read(run.folder)
    losses = agreement.loss_differences(reference or trace, trace)
    return _Outcome(cell, Judgement("ok"), run.folder, trace, run.summary, losses)


def _verdict(outcomes: list[_Outcome], nudged: list[_Outcome]) -> tuple[str, str]:
    statuses = [outcome.judgement.status for outcome in outcomes]
    ran, skipped = len(statuses) - statuses.count("skipped"), statuses.count("skipped")
    if count := statuses.count("disagrees"):
        return "disagree", f"Disagreement, in {count} of {ran} runs."
    if count := sum(each.judgement.status == "failed" for each in (*outcomes, *nudged)):
        return "failed", f"No answer: {count} of the runs failed."
    if nudged[-1].judgement.status != "ok":
        return "inconclusive", (
            "Inconclusive: a change of one ulp in the initial weights alone exceeds the limit, so "
            "a fault in the later steps cannot be told from rounding. Try fewer steps, as with "
            "--set stop_at_step=5."
        )
    return "agree", f"All {ran} runs agree" + (f"; {skipped} skipped." if skipped else ".")


def _metrics(outcomes: list[_Outcome]) -> dict[str, float]:
    losses = [outcome.losses for outcome in outcomes if outcome.losses]
    return {
        "max_difference": max(map(max, losses)),
        "first_loss_difference": max(each[0] for each in losses),
    }
