"""Which of a run's figures are new to MLflow. Of a replayed step or epoch it keeps the first."""

from collections.abc import Iterator
from typing import Any

from meshrun.formats.events import EpochEnded, Event, HostsTimed, Resumed, StepEnded, Trained
from meshrun.tracking import translation

_UNSENT = (0, None)  # the position and the value of a metric's last point, before its first


def new_points(event: Event, marks: dict[str, Any]) -> Iterator[tuple[str, float, int]]:
    """(name, value, step) for each. `marks` tells what MLflow has been sent, and is updated."""
    if isinstance(event, Resumed):
        marks[event.kind] = max(marks.get(event.kind, 0), event.number)
    elif isinstance(event, StepEnded | HostsTimed | EpochEnded):
        number = event.position if isinstance(event, EpochEnded) else event.step
        if number <= marks.get(event.kind, 0):
            return
        marks[event.kind] = number
    points = list(translation.metrics(event, marks.get(Resumed.kind, 0)))
    if isinstance(event, Trained):
        # MLflow shows the newest point of a metric's last step, which should be the kept model's.
        for name, value in event.scores.items():
            last, shown = marks.get(name, _UNSENT)
            if value != shown:
                points.append((name, value, max(last, event.epochs + 1)))
    for name, value, step in points:
        is_score = isinstance(event, EpochEnded | Trained) and name in event.scores
        if is_score and step >= marks.get(name, _UNSENT)[0]:
            marks[name] = step, value
        yield name, value, step
