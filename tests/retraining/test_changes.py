from types import SimpleNamespace

import pytest

import meshrun
from meshrun.config.retraining import Retrain
from meshrun.retraining.changes import inputs_of


@pytest.mark.parametrize(
    ("overrides", "file", "changed"),
    [
        ({"epochs": 1, "retrain": {"cron": None, "keep_runs": 2}}, "notes.py", []),
        ({"optimizer.momentum": 0.5}, "notes.py", ["parameters"]),
        ({"retrain.margin": 0.01}, "notes.py", ["gate"]),
        ({}, "blocks.py", ["code"]),
    ],
)
def test_only_what_could_alter_a_decision_is_a_change(bare, overrides, file, changed):
    def inputs(overrides):
        job = meshrun.load("tiny", {"model": "nets:build", **overrides})
        return inputs_of(job, SimpleNamespace(fingerprint=""), job.config.retrain or Retrain())

    (bare.root / "nets.py").write_text("import blocks\n")
    (bare.root / "blocks.py").touch()
    before = inputs({})
    (bare.root / file).write_text("WIDTH = 2\n")
    assert [key for key, value in inputs(overrides).items() if before[key] != value] == changed
