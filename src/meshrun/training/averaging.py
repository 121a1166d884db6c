"""`average`: an exponential average of the weights, which is what a run validates and saves."""

import math
from collections.abc import Sequence

from meshrun.engines.interface import Array, Clock, Program, Shards, State
from meshrun.models.interface import Model, Variable
from meshrun.sharding.plan import is_averaged
from meshrun.training.optimizers import Numbers


def share_in_average(decay: float, step: int) -> float:
    """Of the weights after `step`. As in Optax's debiased `ema`, the initial ones have none."""
    return math.expm1(math.log(decay)) / math.expm1(step * math.log(decay))


def averaged_variables(model: Model) -> dict[int, Variable]:
    """By their place among the trainable variables and then the others."""
    return {
        at: variable
        for at, variable in enumerate([*model.trainable, *model.non_trainable])
        if is_averaged(variable.shape, at < len(model.trainable)) and "float" in variable.dtype
    }


def with_averages(state: State, places: Sequence[int]) -> State:
    """The averaged weights, as a state without slots."""
    weights, count = [*state.trainable, *state.non_trainable], len(state.trainable)
    for at, average in zip(places, state.slots[len(state.slots) - len(places) :], strict=True):
        weights[at] = average
    return State(weights[:count], weights[count:], [])


class Averaging:
    """Its slots are those of `inner`, and then the averages of the weights at `places`."""

    def __init__(self, inner: Program, places: Sequence[int]) -> None:
        self._inner, self._places, self.loss = inner, places, inner.loss

    def update(
        self, state: State, gradients: list[Array], figures: Array, clock: Clock, shards: Shards
    ) -> tuple[State, Array]:
        own = len(state.slots) - len(self._places)
        inner = state._replace(slots=state.slots[:own])
        new, figures = self._inner.update(inner, gradients, figures, clock, shards)
        weights, share = [*new.trainable, *new.non_trainable], Numbers.of(clock).share_in_average
        averages = [
            average + (weights[at] - average) * share
            for at, average in zip(self._places, state.slots[own:], strict=True)
        ]
        return new._replace(slots=new.slots + averages), figures
