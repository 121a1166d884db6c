"""All that an engine does: place state on devices, compile a step, and fetch results."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from meshrun.sharding.plan import Spec

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array = Any  # the engine's own type, on its devices


class State(NamedTuple):
    trainable: list[Array]
    non_trainable: list[Array]
    slots: list[Array]


class Batch(NamedTuple):
    """One row an example, so every field is split as the plan splits the batch."""

    images: Array
    labels: Array
    keys: Array  # the source of each example's randomness at this step


class Clock(NamedTuple):
    """Scalars from the host. As inputs, they let one compiled step serve every schedule."""

    steps_done: Array
    learning_rate: Array


class Program(Protocol):
    """The maths of a step, as pure functions written in Keras's operations."""

    def loss(
        self, trainable: list[Array], non_trainable: list[Array], batch: Batch
    ) -> tuple[Array, tuple[Array, list[Array]]]:
        """The mean loss; then the accuracy and the new non-trainable weights."""

    def update(self, state: State, gradients: list[Array], clock: Clock) -> State: ...


# Returns the new state and [loss, accuracy], without waiting. The old state is used up.
Step = Callable[[State, Batch, Clock], tuple[State, Array]]
# From trainable weights, non-trainable weights and images to one row an image.
Forward = Callable[[list[Array], list[Array], Array], Array]


class Engine(Protocol):
    def rewrites(self, layer: Any) -> dict[str, Callable[..., Array]]:
        """Methods of a Keras layer that have a faster form here, by name."""

    def place(self, value: "NDArray[Any]", spec: Spec) -> Array:
        """Put a variable on the devices."""

    def feed(self, value: "NDArray[Any]", spec: Spec) -> Array:
        """Put an input of one step on the devices."""

    def shard_shape(self, array: Array) -> list[int]:
        """The shape of what one device really holds."""

    def compile_step(self, program: Program, state: State, batch: Batch, clock: Clock) -> Step: ...

    def compile_forward(self, forward: Forward, state: State, images: Array) -> Forward: ...

    def fetch(self, array: Array) -> "NDArray[Any]":
        """Wait for the array, and bring all of it to the host."""
