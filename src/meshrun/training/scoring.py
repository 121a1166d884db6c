"""Run a model over a whole split: every example once, whatever the batch and the devices."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.data.prepared import Split
from meshrun.engines.interface import Array, Engine, State
from meshrun.models.derived import DerivedModel
from meshrun.sharding.plan import Layout
from meshrun.training.batches import prefetched


class Scorer:
    def __init__(
        self, engine: Engine, layout: Layout, model: DerivedModel, state: State, split: Split
    ) -> None:
        self._engine, self._layout, self._split = engine, layout, split
        self._forward = engine.compile_forward(
            lambda trainable, others, inputs: model.predict(trainable, others, *inputs),
            state,
            [self._images(0)],
        )

    def _images(self, start: int) -> Array:
        images = self._split.images[start : start + self._layout.batch_size]
        padding = [(0, self._layout.batch_size - len(images)), (0, 0), (0, 0), (0, 0)]
        return self._engine.feed(np.pad(images, padding), self._layout.batch_spec)

    def outputs(self, state: State) -> Iterator[tuple[NDArray[Any], NDArray[np.int32]]]:
        """The model's outputs and the true labels, a batch at a time, without the padding."""
        starts = range(0, len(self._split.labels), self._layout.batch_size)
        for start, images in zip(starts, prefetched(self._images, starts), strict=True):
            labels = self._split.labels[start : start + self._layout.batch_size]
            outputs = self._forward(state.trainable, state.non_trainable, [images])
            yield self._engine.fetch(outputs)[: len(labels)], labels
