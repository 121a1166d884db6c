"""Recompute a block in the backward pass."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from meshrun.models.interface import Block, Tensor


def _together(tensors: list[Tensor]) -> list[Tensor]:
    """None is there before all are. TensorFlow runs whatever is ready: every block's dropout masks
    at the step's start, and the weights' gradients, with what they keep alive, at its end."""
    return list(tf.identity_n(tensors)) if tensors else []


def recomputed(function: Block, weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    def flat(tensors: list[Tensor]) -> list[Tensor]:
        return function(tensors[: len(weights)], tensors[len(weights) :])

    arguments = list(map(tf.convert_to_tensor, [*weights, *inputs]))

    def backward(*upstream: Any) -> list[Any]:
        given = {at: tf.convert_to_tensor(x) for at, x in enumerate(upstream) if x is not None}
        with tf.control_dependencies(list(given.values())):  # or it would run at the step's start
            again = [tf.identity(x) for x in arguments]
        learning = [x for x in again if x.dtype.is_floating]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(learning)
            outputs = flat(again)
        places = [at for at in given if outputs[at].dtype.is_floating]
        sums = tape.gradient([outputs[at] for at in places], learning, [given[at] for at in places])
        ready = iter(_together([tf.convert_to_tensor(x) for x in sums if x is not None]))
        found = (None if x is None else next(ready) for x in sums)
        return [next(found) if x.dtype.is_floating else None for x in again]

    with record.stop_recording():
        results = _together(flat(_together(arguments)))
    record.record_operation("Recomputed", results, arguments, backward)
    return results
