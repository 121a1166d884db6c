"""The optimizers, as pure functions, with Keras's formulas. Muon and clipping have PyTorch's.

Keras's own are three implementations: TensorFlow's refuses `stateless_apply`, and PyTorch's
works in place. Tests hold these to the same results.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from numpy.typing import NDArray

from meshrun.engines.interface import Array, Clock, Shards
from meshrun.models.interface import Variable

Settings = Mapping[str, Any]
# What to subtract from the variable, and its new slots.
Change = tuple[Array, list[Array]]
# From a weight, its two slots, its gradient and `_adam_numbers`, to the new weight and slots.
AdamKernel = Callable[[Array, Array, Array, Array, Array], Sequence[Array]]
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Numbers(NamedTuple):
    """A clock's numbers. Each `rest` is 1 less its number, taken before that is rounded."""

    learning_rate: Array
    share_in_average: Array  # of this step's weights
    weight_decay: Array
    clip_norm: Array
    epsilon: Array
    momentum: Array
    rho: Array
    beta_1: Array
    beta_2: Array
    momentum_rest: Array
    rho_rest: Array
    beta_1_rest: Array
    beta_2_rest: Array

    @staticmethod
    def packed(settings: Settings, **of_this_step: float) -> NDArray[np.float32]:
        given = {name: settings.get(name) or 0 for name in Numbers._fields} | of_this_step
        given |= {name: 1 - given[name[:-5]] for name in given if name.endswith("_rest")}
        return np.array(list(given.values()), np.float32)

    @staticmethod
    def of(clock: Clock) -> "Numbers":
        return Numbers._make(ops.unstack(clock.numbers))


def structure(settings: Settings) -> dict[str, Any]:
    """All that a compiled step depends on. Of the numbers, that is only whether they are 0."""
    return {key: bool(x) if key in Numbers._fields else x for key, x in settings.items()}


def is_matrix(variable: Variable) -> bool:
    """A convolution's kernel is one. A bias is none, though in Keras's attention it has 2 axes."""
    return len(variable.shape) > 1 and not variable.path.endswith("bias")


class Optimizer:
    def __init__(
        self,
        settings: Settings,
        variables: Sequence[Variable],
        output_axis: int,
        adam_kernel: AdamKernel | None = None,
    ) -> None:
        """`output_axis` is that of a kernel: 0 or -1."""
        self._settings, self._variables = structure(settings), variables
        self._output_axis, self._adam_kernel = output_axis, adam_kernel

    def update(
        self,
        weights: list[Array],
        gradients: list[Array],
        slots: list[Array],
        clock: Clock,
        shards: Shards,
    ) -> tuple[list[Array], list[Array], Array | None]:
        """The new weights and slots; with `clip_norm`, also the gradient's norm before clipping.

        The slots are those of the first variable, then of the second, and so on.
        """
        numbers, norm = Numbers.of(clock), None
        if self._settings.get("clip_norm"):
            norm = ops.sqrt(shards.total([ops.sum(x * x) for x in gradients]))
            scale = ops.minimum(numbers.clip_norm / (norm + 1e-6), 1.0)
            gradients = [gradient * scale for gradient in gradients]
        each, new_weights, new_slots = len(slots) // len(weights), [], []
        step = ops.cast(clock.steps_done + 1, "float32")
        for at, pair in enumerate(zip(weights, gradients, strict=True)):
            own = slots[at * each : (at + 1) * each]
            weight, own = self._updated(at, pair[0], pair[1], own, numbers, step, shards)
            if constraint := self._variables[at].constraint:
                weight = shards.on_gathered(at, constraint, weight)
            new_weights.append(weight)
            new_slots.extend(own)
        return new_weights, new_slots, norm

    def _updated(
        self,
        at: int,
        weight: Array,
        gradient: Array,
        slots: list[Array],
        numbers: Numbers,
        step: Array,
        shards: Shards,
    ) -> tuple[Array, list[Array]]:
        settings, variable = self._settings, self._variables[at]
        rules = settings.get("learning_rate_factors", [])
        if rule := next((each for each in rules if re.search(each["match"], variable.path)), None):
            numbers = numbers._replace(learning_rate=numbers.learning_rate * rule["factor"])
        decays = bool(settings["weight_decay"])
        decays &= is_matrix(variable) or settings.get("decay") != "matrices"
        if decays and settings.get("coupled_decay"):
            gradient, decays = gradient + weight * numbers.weight_decay, False
        by_muon = settings["name"] == "muon" and self._is_for_muon(variable)
        by_adam = not by_muon and settings["name"] not in ("sgd", "rmsprop")
        if by_adam and self._adam_kernel and variable.dtype == "float32":
            packed = _adam_numbers(numbers, step, decays)
            weight, *slots = self._adam_kernel(weight, slots[0], slots[1], gradient, packed)
            return weight, slots
        if decays:
            weight = weight - weight * numbers.weight_decay * numbers.learning_rate
        if settings["name"] == "sgd":
            change, slots = _sgd(gradient, slots, numbers, settings.get("nesterov", False))
        elif settings["name"] == "rmsprop":
            change, slots = _rmsprop(gradient, slots, numbers)
        elif by_muon:
            direction, slots = _muon_momentum(gradient, slots, numbers, settings["nesterov"])
            whole = partial(_orthogonalised, output_axis=self._output_axis)
            change = shards.on_gathered(at, whole, direction) * numbers.learning_rate
        else:
            change, slots = _adam(gradient, slots, numbers, step)
        return weight - change, slots

    def _is_for_muon(self, variable: Variable) -> bool:
        exclude = self._settings["exclude"]
        return is_matrix(variable) and not (exclude and re.search(exclude, variable.path))


def _sgd(gradient: Array, slots: list[Array], numbers: Numbers, nesterov: bool) -> Change:
    change = gradient * numbers.learning_rate
    if not slots:
        return change, []
    velocity = slots[0] * numbers.momentum - change
    return change - velocity * numbers.momentum if nesterov else -velocity, [velocity]


def _rmsprop(gradient: Array, slots: list[Array], numbers: Numbers) -> Change:
    square = slots[0] * numbers.rho + gradient * gradient * numbers.rho_rest
    change = gradient * numbers.learning_rate / ops.sqrt(square + numbers.epsilon)
    if len(slots) == 1:
        return change, [square]
    change = slots[1] * numbers.momentum + change
    return change, [square, change]


def _adam_rate(numbers: Numbers, step: Array) -> Array:
    rate = numbers.learning_rate * ops.sqrt(1 - ops.power(numbers.beta_2, step))
    return rate / (1 - ops.power(numbers.beta_1, step))


def _adam_numbers(numbers: Numbers, step: Array, decays: bool) -> Array:
    """The second is the share of the weight that decay takes."""
    decay = numbers.weight_decay * numbers.learning_rate * float(decays)
    rests = numbers.beta_1_rest, numbers.beta_2_rest
    return ops.stack([_adam_rate(numbers, step), decay, *rests, numbers.epsilon])


def _adam(gradient: Array, slots: list[Array], numbers: Numbers, step: Array) -> Change:
    rate = _adam_rate(numbers, step)
    mean = slots[0] + (gradient - slots[0]) * numbers.beta_1_rest
    square = slots[1] + (gradient * gradient - slots[1]) * numbers.beta_2_rest
    return mean * rate / (ops.sqrt(square) + numbers.epsilon), [mean, square]


def _muon_momentum(gradient: Array, slots: list[Array], numbers: Numbers, nesterov: bool) -> Change:
    """A plan gives every variable as many slots, so the second is there, and unused."""
    mean = slots[0] + (gradient - slots[0]) * numbers.momentum_rest
    return gradient + (mean - gradient) * numbers.momentum if nesterov else mean, [mean, slots[1]]


def _orthogonalised(direction: Array, output_axis: int) -> Array:
    """Five Newton-Schulz steps, scaled to the size of AdamW's changes so that one rate suits both.

    PyTorch takes them in bfloat16, whose rounding would differ between engines.
    """
    shape = tuple(direction.shape)
    x = ops.reshape(direction, (-1, shape[-1]) if output_axis else (shape[0], -1))
    tall, longer = x.shape[0] > x.shape[1], max(x.shape)
    x = ops.transpose(x) if tall else x
    x = x / ops.maximum(ops.sqrt(ops.sum(x * x)), 1e-7)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = ops.matmul(x, ops.transpose(x))
        x = a * x + ops.matmul(b * gram + c * ops.matmul(gram, gram), x)
    return ops.reshape(ops.transpose(x) if tall else x, shape) * (0.2 * longer**0.5)
