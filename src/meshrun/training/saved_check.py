"""Check that the saved model, loaded in a new process, gives the outputs that were validated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Engine, State
from meshrun.errors import InputError
from meshrun.formats import checkpoints
from meshrun.formats.record import Settings
from meshrun.formats.run_folder import RunFolder
from meshrun.models.interface import Model
from meshrun.objectives.interface import Arrays, Objective
from meshrun.sharding.plan import Plan
from meshrun.training.placement import Placement, final_weights
from meshrun.training.scoring import Scorer
from meshrun.training.signatures import Signatures

# What rounding explains in float32, and with the shorter numbers of bfloat16 and of accelerators.
_EXACT, _INEXACT = 1e-3, 3e-2
_MOST_UNEXPLAINED = 0.25  # where no layer differs, a smaller difference is only a warning


class Kept(NamedTuple):
    """The model that training kept."""

    examples: Arrays  # the validation split
    outputs: NDArray[Any]  # the first ones, for the first examples
    rebuild: Callable[[], Model]  # in float32 and with its trunk
    earlier: bool  # than the last step


class SavedModelCheck:
    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        folder: RunFolder,
        objective: Objective,
        settings: Settings,
        trained: Kept,
    ) -> None:
        self._engine, self._plan, self._folder = engine, plan, folder
        self._objective, self._trained, count = objective, trained, len(trained.outputs)
        self._inputs = {name: field[:count] for name, field in trained.examples.items()}
        exact = plan.accelerator == "cpu" or settings.matmul_precision == "highest"
        self._tolerance = _EXACT if exact and settings.precision == "float32" else _INEXACT

    def run(self, saved: Model, state: State, scorer: Scorer) -> str | None:
        """Raises an error that names the first layer that differs. It may return a warning."""
        expected = self._trained.outputs
        actual = np.concatenate(list(scorer.of(self._inputs).outputs(state)))
        actual = actual.reshape(len(expected), -1)[:, : expected.shape[1]]
        if (distance := self._objective.distance(expected, actual)) <= self._tolerance:
            return None
        fault = f"{self._folder.model.name} does not give the outputs of the model that was trained"
        if layer := self._first_difference(saved, state):
            raise InputError(
                f"{fault}, so do not use it. The first layer that differs is {layer}. Keep all of "
                "its state in its weights or its get_config, and compute whatever depends on its "
                "weights in `call`."
            )
        fault += f": they differ by {distance:.1%}, though no layer differs when it is built again"
        cause = (
            "The saved model computes in float32: try `precision: float32` and `matmul_precision: "
            "highest`. Or else look for a value that differs between processes, such as a random "
            "number that is drawn on import."
        )
        if not distance <= _MOST_UNEXPLAINED:
            raise InputError(f"{fault}. {cause}")
        return f"{fault}. {cause}"

    def _first_difference(self, saved: Model, state: State) -> str | None:
        if not (found := checkpoints.newest_first(self._folder.checkpoints)):
            return None
        model, earlier = self._trained.rebuild(), self._trained.earlier
        weights = final_weights(checkpoints.Checkpoint(found[0]), [model], earlier=earlier)
        placed = Placement(self._engine, self._plan, model).place(lambda v: weights[v.path])
        names, expected = self._signatures(model, placed)
        _, actual = self._signatures(saved, state)
        # The saved model may have more layers at its end, such as a softmax.
        for name, (signature, norm), (other, _) in zip(names, expected, actual, strict=False):
            if not np.abs(signature - other).max() <= self._tolerance * norm.max():
                return name
        return None

    def _signatures(self, model: Model, state: State) -> tuple[Sequence[str], NDArray[Any]]:
        """The layers' names, and an array with the axes layer, (signature, norm) and example."""
        signatures = Signatures(model, self._objective.inputs, training=False)
        scorer = Scorer(self._engine, self._plan, signatures.forward, state, self._inputs)
        return signatures.layers, np.concatenate(list(scorer.outputs(state))).transpose(1, 2, 0)
