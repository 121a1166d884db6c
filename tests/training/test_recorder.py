"""Steps' lines are written several at a time, and none is lost or misdated by that."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from meshrun.errors import MeshrunError
from meshrun.formats.event_log import EventLog
from meshrun.formats.events import StepEnded
from meshrun.training import recorder as recording


@pytest.fixture
def log(tmp_path):
    return EventLog(tmp_path / "events.jsonl")


@pytest.fixture
def clock(monkeypatch):
    """It stands still until a test moves it."""
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter, clock.time = (lambda: clock.now), (lambda: 1000 + clock.now)
    monkeypatch.setattr(recording, "time", clock)
    return clock


def started(log, runs_ahead):
    engine = SimpleNamespace(runs_ahead=runs_ahead, fetch=np.asarray, device_names=["cpu:0"])
    recorder = recording.Recorder(
        engine,
        log,
        ["loss", "accuracy"],
        batch_size=10,
        log_every=5,
        last_step=20,
        steps_per_epoch=20,
    )
    recorder.begin(time.perf_counter() - 1)
    return recorder


def written(log, field):
    return [getattr(event, field) for event in log.of_kind(StepEnded)]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_every_step_has_its_line_once_the_recorder_is_drained(log, runs_ahead):
    recorder = started(log, runs_ahead)
    for step in range(1, 21):
        recorder.add(step, 0.1, [[step - 1, 1, 0, 1], [step + 1, 1, 1, 1]])
    assert recorder.drain() == [20, 210, 10]
    assert written(log, "step") == written(log, "loss") == [*range(1, 21)]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_nan_is_the_last_line_and_names_its_own_step(log, runs_ahead):
    recorder = started(log, runs_ahead)
    with pytest.raises(MeshrunError, match="NaN at step 4"):
        for step in range(1, 21):
            recorder.add(step, 0.1, [[np.nan if step > 3 else 1, 1, 0, 1]])
        recorder.drain()
    assert written(log, "loss") == [1, 1, 1, None]


def test_quick_steps_wait_for_a_slow_one_and_keep_their_own_times(log, clock):
    recorder, lines = started(log, runs_ahead=False), []
    for step, clock.now in enumerate([1, 1.01, 1.02, 2, 3], 1):
        recorder.add(step, 0.1, [[1, 1, 0, 1]])
        lines.append(len(written(log, "step")))
    assert lines == [1, 1, 1, 4, 5]
    assert written(log, "time") == [1001, 1001.01, 1001.02, 1002, 1003]
    assert recorder.meter.steady_rate == 20
