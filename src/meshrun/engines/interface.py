"""All that an engine does: place state on devices, compile a step, and fetch results."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from meshrun.lazy import Value
from meshrun.models.interface import Compiler
from meshrun.sharding.plan import Spec

Array = Any  # the engine's own type, on its devices
# Named fields. Each has one row an example, and so is split as the plan splits the batch.
Batch = dict[str, Array]


class State(NamedTuple):
    trainable: list[Array]
    non_trainable: list[Array]
    slots: list[Array]


class Clock(NamedTuple):
    """From the host. As inputs, they let one compiled step serve every schedule and rate."""

    steps_done: Array
    numbers: Array  # a vector of float32, such as the learning rate


class Shards:
    """An update's view of the whole variables. An engine that passes it shards overrides these."""

    def on_gathered(self, at: int, function: Callable[[Array], Array], value: Array) -> Array:
        """`function` of a value that is split as the trainable variable `at` is."""
        return function(value)

    def total(self, sums: list[Array]) -> Array:
        """From a sum over each trainable variable, the sum over the whole model."""
        return sum(sums[1:], sums[0])


class Program(Protocol):
    """The maths of a step, as pure functions written in Keras's operations."""

    def loss(
        self, trainable: list[Array], non_trainable: list[Array], batch: Batch
    ) -> tuple[Array, tuple[Array, list[Array]]]:
        """What to differentiate; then the step's figures, and the new non-trainable weights.

        An engine with replicas averages the gradients and the figures over them.
        """

    def update(
        self, state: State, gradients: list[Array], figures: Array, clock: Clock, shards: Shards
    ) -> tuple[State, Array]:
        """The new state, and the figures with any that it adds. Elementwise, but for `shards`."""


# Returns the new state and the figures, without waiting. The old state may be overwritten.
Step = Callable[[State, Batch, Clock], tuple[State, Array]]
# From trainable weights, non-trainable weights and a batch to one row an example.
Forward = Callable[[list[Array], list[Array], Batch], Array]


class Engine(Compiler, Protocol):
    device_names: list[str]  # of all processes, in the mesh's order
    held: list[int]  # which of those are this process's
    runs_ahead: bool  # a step returns before the devices have finished it

    def place(self, value: Value, spec: Spec) -> Array:
        """Put a variable on the devices. A process reads only the parts that its own hold."""

    def feed(self, value: Value, spec: Spec) -> Array:
        """Put an input of one step on the devices."""

    def shards(self, array: Array) -> list[Array]:
        """What each of this process's devices really holds, in the mesh's order."""

    def compile_step(self, program: Program, state: State, batch: Batch, clock: Clock) -> Step: ...

    def compile_forward(self, forward: Forward, state: State, batch: Batch) -> Forward: ...

    def fetch(self, array: Array) -> NDArray[Any]:
        """Wait for the array, and bring all of it to the host.

        One that is split over processes must be fetched by all of them, in one order.
        """

    def peak_memory(self) -> int | None:
        """The most bytes that an accelerator has held, where the engine can tell."""

    def tracing(self, folder: Path) -> AbstractContextManager[object]:
        """Run the framework's own profiler during a block, and leave its trace in `folder`."""
