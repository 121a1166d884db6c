"""Try candidates one by one, each against the fastest so far.

A shared CPU's speed changes by a third within seconds, so there the two take short turns, and what
counts is their ratio. An accelerator has room for one process, and is steady.
"""

import math
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import psutil

from meshrun.errors import MeshrunError
from meshrun.formats.events import Timed
from meshrun.formats.prepared import PreparedData
from meshrun.planning.plans import too_large
from meshrun.progress import log
from meshrun.reports.tables import speed_of
from meshrun.runs.lifecycle import reason_for
from meshrun.studies.parent_run import ParentRun
from meshrun.studies.tuning.candidates import Candidate
from meshrun.studies.tuning.trial import Trial, status_of

_TURN_SECONDS, _ALONE_SECONDS, _MOST_SECONDS = 0.15, 1.5, 8
_LEAST_PAIRS = 3
_MARGIN = 1.02  # on a tie, the candidate that was tried first stays the leader


@dataclass
class Outcome:
    candidate: Candidate
    status: str
    reason: str | None = None
    figures: dict[str, float] = field(default_factory=dict)
    score: float = 0.0  # examples a second, on the scale of the first trial
    run_dir: str | None = None
    seconds: float = 0.0

    def to_json(self, best: float) -> dict[str, Any]:
        result = self.figures | {"relative_speed": self.score / best} if self.score else None
        return {
            "name": self.candidate.name,
            "settings": self.candidate.settings,
            "status": self.status,
            "reason": self.reason,
            "result": result,
            "run_dir": self.run_dir,
        }


class Ranking(ExitStack):
    """While it is open, the fastest trial's worker may be kept, to be timed against the next."""

    def __init__(self, parent: ParentRun, data: PreparedData, memory: int | None) -> None:
        super().__init__()
        self._parent, self._data, self._memory = parent, data, memory
        self.outcomes: list[Outcome] = []
        self.leader: Outcome | None = None
        self._waiting: Trial | None = None

    def attempt(self, candidate: Candidate, deadline: float) -> None:
        self.outcomes.append(outcome := Outcome(candidate, "ok"))
        if reason := too_large(candidate.planned, self._memory):
            outcome.status, outcome.reason = "too large", reason
            self._parent.refused(candidate.name, candidate.settings, reason)
        elif time.monotonic() > deadline:
            outcome.status = "not tried"
            return
        else:
            try:
                self._time(outcome, deadline)
            except MeshrunError as error:
                outcome.status, outcome.reason = status_of(error), reason_for(error)
        figures = outcome.figures
        log.info("%s: %s", candidate.name, speed_of(figures) if figures else outcome.status)

    def _time(self, outcome: Outcome, deadline: float) -> None:
        candidate, leader = outcome.candidate, self.leader
        leader_memory = leader.figures.get("peak_memory_bytes", 0) if leader else 0
        if psutil.virtual_memory().available < 2 * leader_memory:
            self._stop_leader()
        with ExitStack() as stack:
            child = self._parent.child(candidate.name, candidate.planned, self._data)
            trial = Trial(stack.enter_context(child), deadline, self._memory)
            outcome.run_dir = str(trial.run.folder.path)
            stack.enter_context(trial.started(candidate.planned.job.workspace.state("compiled")))
            if leader and self._waiting:
                try:
                    outcome.score = leader.score * _ratio(trial, self._waiting, deadline)
                except MeshrunError:  # if the new trial caused it, the burst below raises it again
                    self._stop_leader()
            if not outcome.score:
                outcome.score = trial.burst(_ALONE_SECONDS)
            outcome.figures = trial.timing.figures()
            trial.run.folder.events.append(Timed(metrics=outcome.figures))
            if not leader or outcome.score > _MARGIN * leader.score:
                self._stop_leader()
                self.leader = outcome
                if candidate.planned.plan.accelerator == "cpu":
                    self._waiting = trial
                    self.enter_context(stack.pop_all())

    def _stop_leader(self) -> None:
        self._waiting = None
        self.close()


def _ratio(trial: Trial, leader: Trial, deadline: float) -> float:
    """The ratio of their speeds, measured until the gap is three standard errors or time is up."""
    gaps: list[float] = []
    end = min(deadline, time.monotonic() + _MOST_SECONDS)
    while True:
        order = [trial, leader][:: -1 if len(gaps) % 2 else 1]
        speeds = {each: each.burst(_TURN_SECONDS) for each in order}
        gaps.append(math.log(speeds[trial] / speeds[leader]))
        gap = statistics.fmean(gaps)
        if len(gaps) < _LEAST_PAIRS:
            if time.monotonic() < deadline:
                continue
            return math.exp(gap)
        error = max(0.1, statistics.stdev(gaps)) / math.sqrt(len(gaps))
        if abs(gap) > 3 * error or time.monotonic() > end:
            return math.exp(gap)
