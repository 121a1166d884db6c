"""All that training needs of a model, however it was written. It knows no device and no loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from meshrun.lazy import Part

Tensor = Any  # the engine's own type
# The values of the trainable variables and of the others, in the model's order.
Weights = tuple[Sequence[Tensor], Sequence[Tensor]]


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

    def rewrites(self, layer: Any) -> dict[str, Callable[..., Tensor]]:
        """Methods of a Keras layer that have a faster form here, by name."""
        return {}

    def kernels(self) -> dict[str, Callable[..., Tensor]]:
        """Faster forms of a traced module's `convolve`, `largest` and `normalise`."""
        return {}

    def fused(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`function` as one kernel, where the whole step is not compiled by XLA anyway."""
        return function


class Output(NamedTuple):
    value: Tensor  # float32, with one row an example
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
        """In its author's format. `weights` are by path, with those of its trunk if it has one."""


class Trunk(NamedTuple):
    """A model's frozen first part, which gives an example the same features at every step."""

    model: Model
    architecture: str  # whatever affects the features, besides the weights
    output_shape: tuple[int, ...]  # of one example
