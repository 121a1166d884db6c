"""The compiled steps that a worker keeps, so that a sweep's trials share them."""

from typing import NamedTuple

from meshrun.files import json_sha256
from meshrun.formats.record import Record
from meshrun.models.interface import Model
from meshrun.sharding.plan import Plan
from meshrun.training.accumulation import Stepper
from meshrun.training.optimizers import structure
from meshrun.training.scoring import Scorer

# These reach a step as inputs, or not at all. The plan says whether there is an average.
_NOT_COMPILED = {
    *("schedule", "average", "epochs", "steps", "repeat", "stop_at_step", "validate_every"),
    *("early_stopping", "keep", "monitor", "log_every", "checkpoint_every"),
}
# On TensorFlow, a compiled step holds on to a state.
_MOST_KEPT, _MOST_BYTES = 8, 1 << 30


class Compilation(NamedTuple):
    step: Stepper
    scorer: Scorer
    model: Model  # the instance that was traced, which knows its operations


class Compilations:
    def __init__(self) -> None:
        self._kept: dict[str, tuple[Compilation, int]] = {}

    def take(self, record: Record, plan: Plan) -> Compilation | None:
        """Others are dropped, the oldest first, to make room for this run's state."""
        found = self._kept.pop(_key(record, plan), None)
        while len(self._kept) >= _MOST_KEPT or sum(n for _, n in self._kept.values()) > _MOST_BYTES:
            del self._kept[next(iter(self._kept))]
        return found and found[0]

    def keep(self, record: Record, plan: Plan, compilation: Compilation) -> None:
        self._kept[_key(record, plan)] = compilation, plan.bytes_per_device


def _key(record: Record, plan: Plan) -> str:
    keys = {key: value for key, value in record.experiment.items() if key not in _NOT_COMPILED}
    keys["optimizer"] = structure(keys["optimizer"]) | {"learning_rate": None}
    inputs = record.trained_on.fingerprint, record.code, record.pretrained_sha256
    keys["text"] = record.text and record.text.to_json()
    return json_sha256([keys, inputs, plan.to_json()])
