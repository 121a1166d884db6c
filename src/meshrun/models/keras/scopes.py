"""A scope in which Keras gets a variable's value only when it reads that variable."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from meshrun.models.interface import Tensor


class OnDemand(keras.StatelessScope):  # type: ignore[misc]
    """It keeps nothing that `value_of` gives, so the whole model is never in memory."""

    def __init__(
        self,
        value_of: Callable[[keras.Variable], Any],
        known: Sequence[tuple[Any, Tensor]] = (),
        collect_losses: bool = True,
    ) -> None:
        """`value_of` may give None, as for a layer's seed."""
        super().__init__(known, collect_losses, initialize_variables=False)
        self._value_of = value_of

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if (known := super().get_current_value(variable)) is not None:
            return known
        value = self._value_of(variable)
        return None if value is None else keras.ops.convert_to_tensor(value, variable.dtype)
