"""All that training needs of an objective. It knows no engine, nor how the model was written."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from meshrun.models.interface import Tensor

Arrays = Mapping[str, NDArray[Any]]  # by name, each with one row an example
FIRST_OUTPUTS = 16  # of a summary are recorded, and the saved model must give them again


class Sum(NamedTuple):
    """A metric is the sum of `value` over the global batch, divided by the sum of `weight`.

    Both have one float32 an example. A mean of each device's or microbatch's mean would change
    with the mesh as soon as examples differ in weight.
    """

    value: Tensor
    weight: Tensor | None = None  # None gives every example the weight 1


class Objective(Protocol):
    inputs: Sequence[str]  # the fields of a batch that the model is given
    metrics: Sequence[str]  # "loss" is the first. Of the others, higher is better

    def sums(self, output: Tensor, batch: Mapping[str, Tensor], training: bool) -> Sequence[Sum]:
        """One for each of `metrics`. It runs on the devices, so it uses Keras's operations."""

    def summary(self, output: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """All that may leave the devices of an output: one short row an example."""

    def validated(
        self, output: Tensor, batch: Mapping[str, Tensor]
    ) -> tuple[Sequence[Sum], Tensor]:
        """`sums` and `summary`, which may share their work."""
        return self.sums(output, batch, training=False), self.summary(output, batch)

    def predictions(self, output: NDArray[Any], batch: Arrays) -> Arrays:
        """What predictions.npz keeps of a batch. `output` is the summary of the saved model's."""

    def distance(self, trained: NDArray[Any], saved: NDArray[Any]) -> float:
        """Between the first outputs of the trained model and of the saved one, relative to their
        size. Both have one row an example."""

    def test_scores(self, predictions: Arrays) -> dict[str, Any]:
        """The figures of the test split, each named test_<metric>."""
