"""The maths of one training step, for any engine."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from meshrun.engines.interface import Array, Batch, Clock, State
from meshrun.models.building import unallocated
from meshrun.models.derived import DerivedModel


class ClassifierProgram:
    def __init__(
        self, model: DerivedModel, optimizer: Mapping[str, Any], label_smoothing: float
    ) -> None:
        self.model = model
        self._smoothing = label_smoothing
        config = {key: value for key, value in optimizer.items() if key != "name"}
        self._optimizer = keras.optimizers.get({"class_name": optimizer["name"], "config": config})
        self.slot_owners: list[keras.Variable] = []  # the weight that each slot belongs to
        add_slot = self._optimizer.add_variable_from_reference

        def add_and_note_slot(owner: keras.Variable, *args: Any, **kwargs: Any) -> keras.Variable:
            self.slot_owners.append(owner)
            return add_slot(owner, *args, **kwargs)

        self._optimizer.add_variable_from_reference = add_and_note_slot
        with unallocated():
            self._optimizer.build(model.trainable)

    def example_losses(self, logits: Array, labels: Array) -> Array:
        log_probabilities = ops.log_softmax(logits)
        target = ops.one_hot(labels, logits.shape[-1]) * (1 - self._smoothing)
        return -ops.sum((target + self._smoothing / logits.shape[-1]) * log_probabilities, axis=-1)

    def loss(
        self, trainable: list[Array], non_trainable: list[Array], batch: Batch
    ) -> tuple[Array, tuple[Array, list[Array]]]:
        logits, penalty, non_trainable = self.model.train(
            trainable, non_trainable, batch.images, batch.keys
        )
        loss = ops.mean(self.example_losses(logits, batch.labels)) + penalty
        right = ops.equal(ops.argmax(logits, axis=-1), batch.labels)
        return loss, (ops.mean(ops.cast(right, "float32")), non_trainable)

    def update(self, state: State, gradients: list[Array], clock: Clock) -> State:
        # A Keras optimizer's variables are its step count, its learning rate, and then its slots.
        trainable, (_, _, *slots) = self._optimizer.stateless_apply(
            [clock.steps_done, clock.learning_rate, *state.slots], gradients, state.trainable
        )
        return State(trainable, state.non_trainable, slots)
