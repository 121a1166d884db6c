"""The maths of one training step, for any engine, model and objective."""

from collections.abc import Callable, Sequence

from keras import ops

from meshrun.engines.interface import Array, Batch, Clock, Shards, State
from meshrun.models.interface import Model
from meshrun.objectives.interface import Objective, Sum
from meshrun.training.batches import KEYS
from meshrun.training.optimizers import Optimizer


def as_columns(sums: Sequence[Sum]) -> list[Array]:
    """Each metric's values, and then its weights."""
    pairs = ((s.value, ops.ones_like(s.value) if s.weight is None else s.weight) for s in sums)
    return [column for pair in pairs for column in pair]


def divisor(weight: Array) -> Array:
    """Avoids dividing by zero: a batch of weight 0 has the loss 0, and no gradient."""
    return ops.where(weight > 0, weight, ops.ones_like(weight))


class StepProgram:
    """A step's figures are each metric's sum and then its weight, in the objective's order.

    With `clip_norm`, the gradient's norm follows as one more metric.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        optimizer: Optimizer,
        mean_over_replicas: Callable[[Array], Array] | None,
    ) -> None:
        self._model, self._objective, self._optimizer = model, objective, optimizer
        self._mean_over_replicas = mean_over_replicas

    def loss(
        self, trainable: list[Array], non_trainable: list[Array], batch: Batch
    ) -> tuple[Array, tuple[Array, list[Array]]]:
        inputs = [batch[name] for name in self._objective.inputs]
        output = self._model.apply((trainable, non_trainable), inputs, batch[KEYS], training=True)
        sums = self._objective.sums(output.value, batch, training=True)
        total, weight, *others = map(ops.sum, as_columns(sums))
        if self._mean_over_replicas and sums[0].weight is not None:
            # The replicas' losses then average to the global sum over the global weight.
            weight = self._mean_over_replicas(weight[None])[0]
        loss = total / divisor(weight) + output.penalty
        figures = ops.stop_gradient(ops.stack([loss * weight, weight, *others]))
        return loss, (figures, list(output.non_trainable))

    def update(
        self, state: State, gradients: list[Array], figures: Array, clock: Clock, shards: Shards
    ) -> tuple[State, Array]:
        weights, slots, norm = self._optimizer.update(
            state.trainable, gradients, state.slots, clock, shards
        )
        if norm is not None:
            figures = ops.concatenate([figures, ops.stack([norm, ops.ones_like(norm)])])
        return State(weights, state.non_trainable, slots), figures
