"""All that training needs of a model, however it was written. It knows no device and no loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from meshrun.lazy import Part

LOGITS_AT_ONCE = {"cpu": 1 << 24, "gpu": 1 << 28, "tpu": 1 << 27}  # on a device

Tensor = Any  # the engine's own type
# The values of the trainable variables and of the others, in the model's order.
Weights = tuple[Sequence[Tensor], Sequence[Tensor]]
# A pure function of weights and inputs. An engine may call it more than once.
Block = Callable[[list[Tensor], list[Tensor]], list[Tensor]]


class Variable(Protocol):
    path: str
    shape: tuple[int, ...]
    dtype: str
    constraint: Callable[[Tensor], Tensor] | None  # applied after each update


@dataclass(eq=False)
class PlainVariable:
    path: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    constraint: Callable[[Tensor], Tensor] | None = None


class Compiler(Protocol):
    """What an engine offers to the model that it compiles. The defaults change nothing."""

    # Where a step sees only its replica's examples: the mean of a tensor over the replicas.
    mean_over_replicas: Callable[[Tensor], Tensor] | None = None
    replicas: int = 1  # how many such steps share a batch
    gathers_by_block: bool = False  # it needs a model's blocks even where none is recomputed
    logits_at_once: int = LOGITS_AT_ONCE["cpu"]  # of the examples that a step sees

    def rewrites(self, layer: Any) -> dict[str, Callable[..., Tensor]]:
        """Methods of a Keras layer that have a faster form here, by name."""
        return {}

    def kernels(self) -> dict[str, Callable[..., Tensor]]:
        """Faster forms of a traced module's `attend`, `convolve`, `largest` and `normalise`, and
        of the optimizer's `adam`."""
        return {}

    def fused(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`function` as one kernel, where the whole step is not compiled by XLA anyway."""
        return function

    def block(
        self, function: Block, weights: list[Tensor], inputs: list[Tensor], recompute: bool
    ) -> list[Tensor]:
        """With `recompute`, the backward pass has only the arguments, and calls it again."""
        return function(weights, inputs)

    def summed(self, function: Block, weights: list[Tensor], parts: list[Tensor]) -> Tensor:
        """The sum of its one result over the inputs' second axis, recomputed a part at a time."""

        def passing_on(weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
            """So the parts follow one another, and the weights' gradient is one running sum."""
            return [*function(weights, inputs), *weights]

        total = 0
        for at in range(parts[0].shape[1]):
            result, *weights = self.block(passing_on, weights, [x[:, at] for x in parts], True)
            total = result + total
        return total


class Output(NamedTuple):
    value: Tensor  # float32, with one row an example; or a language model's `Logits`
    non_trainable: Sequence[Tensor]  # as they are after this call
    penalty: Tensor = 0  # what the model's regularisers add to the mean loss


class Model(Protocol):
    trainable: Sequence[Variable]
    non_trainable: Sequence[Variable]
    flops: int  # of training on one example; as the latest training step was traced
    lengths: Sequence[int]  # to which padded inputs may be cut with the same result, if any

    def initial_value(self, variable: Variable, part: Part = ()) -> NDArray[Any]:
        """`part` of it, which is the same however the variable is sharded."""

    def apply(
        self, weights: Weights, inputs: Sequence[Tensor], keys: Tensor, training: bool
    ) -> Output:
        """A pure function. In training, `keys` are each example's only source of randomness."""

    def layer_outputs(
        self, weights: Weights, inputs: Sequence[Tensor], keys: Tensor, training: bool
    ) -> list[tuple[str, Tensor]]:
        """Each layer's name and output, as they are computed. It shows where two models differ."""

    def unsettled(self, weights: Mapping[str, NDArray[Any]], calls: int) -> list[str]:
        """The layers whose running statistics do not fit the data after `calls` in training."""

    def save(self, weights: Mapping[str, NDArray[Any]], path: Path) -> None:
        """In its author's format. `weights` are by path, with those of its trunk if it has one.

        Each may be read from a file when it is asked for, so it holds one at a time.
        """


class Trunk(NamedTuple):
    """A model's frozen first part, which gives an example the same features at every step."""

    model: Model
    architecture: str  # whatever affects the features, besides the weights
    output_shape: tuple[int, ...]  # of one example
