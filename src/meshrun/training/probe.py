"""A run for `meshrun verify`: the ordinary loop, which also records what each layer computes.

probe.npz has an array for each `<kind>:<name>`. Those of a kind are in the order of computing.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun import randomness
from meshrun.engines.interface import State
from meshrun.files import atomic, remove
from meshrun.formats.document import FORMAT
from meshrun.models.interface import Variable
from meshrun.training.loop import Trainer
from meshrun.training.scoring import Scorer
from meshrun.training.signatures import Signatures

_SAMPLE = 4096  # values of a variable


class Probe(Trainer):
    def __init__(self, *trainer: Any, nudge: int) -> None:
        """A non-zero `nudge` is the seed for moving each initial weight one ulp up or down."""
        super().__init__(*trainer)
        self._nudge = nudge
        self._recorded: dict[str, NDArray[Any]] = {}

    def _initial_value(self, variable: Variable) -> NDArray[Any]:
        value = np.asarray(super()._initial_value(variable))
        if not (self._nudge and any(variable is each for each in self._model.trainable)):
            return value
        key = randomness.key(self._nudge, "nudge", variable.path)
        up = randomness.bits(key, np.arange(value.size)).reshape(value.shape) & 1
        moved = np.nextafter(value, np.where(up, np.inf, -np.inf).astype(value.dtype))
        return np.where(value == 0, value, moved)  # a zero would gain a sign, and flip a ReLU

    def _before_training(self, state: State) -> None:
        count = self._plan.accumulate
        batches = [self._fed(self._microbatch(1, number, count)) for number in range(count)]
        signatures = Signatures(self._model, self._objective.inputs, training=True)
        forward = self._engine.compile_forward(signatures.forward, state, batches[0])
        tables = (forward(state.trainable, state.non_trainable, batch) for batch in batches)
        table = np.concatenate(list(map(self._engine.fetch, tables)))
        for name, column in zip(signatures.layers, table[..., 0].T, strict=True):
            earlier = self._recorded.get(f"output:{name}", column[:0])  # a layer may be used twice
            self._recorded[f"output:{name}"] = np.concatenate([earlier, column])

    def _after_first_step(self, state: State, scorer: Scorer) -> None:
        fetch, model = self._engine.fetch, self._model
        # After one step, a variable's first slot is a multiple of its gradient.
        slots = state.slots[:: self._plan.optimizer_slots]
        for variable, slot in reversed(list(zip(model.trainable, slots, strict=False))):
            self._recorded[f"gradient:{variable.path}"] = _sample(fetch(slot))
        for variable, array in zip(model.non_trainable, state.non_trainable, strict=True):
            self._recorded[f"statistic:{variable.path}"] = _sample(fetch(array))
        rows = np.concatenate(list(scorer.outputs(self._placement.validated(state))))
        self._recorded["validation:logits"] = rows[:, 2 * len(self._objective.metrics) :]

    def _save_model(self, weights: Mapping[str, NDArray[Any]]) -> None:
        for variable in self._model.trainable:
            change = weights[variable.path] - self._initial_value(variable)
            self._recorded[f"change:{variable.path}"] = _sample(change)
            if self._plan.averaged:
                self._recorded[f"average:{variable.path}"] = _sample(change)
        with atomic(self._folder.probe) as draft:
            np.savez(draft, allow_pickle=False, version=FORMAT, **self._recorded)
        remove(self._folder.checkpoints)


def _sample(array: NDArray[Any]) -> NDArray[Any]:
    if array.size <= _SAMPLE:
        return array.ravel()
    return array.ravel()[randomness.bits(randomness.key("sample"), np.arange(_SAMPLE)) % array.size]
