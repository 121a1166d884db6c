"""One baseline in a process of its own: `contender LOOP WORKLOAD PRECISION [ARGUMENT...]`.

Each line on stdin is a request, in JSON, and is answered by a line on stdout.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import WORKLOADS
from meshrun.formats.prepared import PreparedData, Split
from meshrun.training.imports import refuse_others


class Contender:
    def __init__(self, loop: str, workload: str, precision: str, *arguments: str) -> None:
        self._workload, self._precision, self._arguments = WORKLOADS[workload], precision, arguments
        self._module = importlib.import_module(f"benchmarks.baselines.{loop}")
        self._loop: Any = None
        self._step_seconds = 0.0
        count, random = 4 * self._workload.batch_size, np.random.default_rng(0)
        self._examples = Split(
            random.integers(256, size=(count, *self._workload.image_shape), dtype="uint8"),
            random.integers(self._workload.classes, size=count, dtype="int32"),
        )

    def _make(self, steps: int) -> Any:
        return self._module.Loop(self._workload, self._precision, steps, *self._arguments)

    def data(self, folder: str) -> None:
        """Without it, the images are noise."""
        self._examples = PreparedData.open(Path(folder)).split("train")

    def turn(self, seconds: float) -> float:
        if not self._loop:
            self.steps(2)
        return self.steps(max(2, round(seconds / self._step_seconds)))

    def steps(self, steps: int) -> float:
        """Images a second. The first call compiles, and does not count that."""
        if not self._loop:
            self._loop = self._make(10**5)
            self.steps(2)
        images, labels = self._examples
        rows = np.arange(steps * self._workload.batch_size) % len(labels)
        images, labels = np.asarray(images)[rows], np.asarray(labels)[rows]
        started = time.perf_counter()
        seconds = self._loop.train(images, labels) or time.perf_counter() - started
        self._step_seconds = seconds / steps
        return self._workload.batch_size / self._step_seconds

    def first_step(self, _: None) -> None:
        self._make(10**5).train(*(x[: self._workload.batch_size] for x in self._examples))

    def run(self, keys: dict[str, Any]) -> Any:
        return self._module.run(self._workload, self._precision, **keys)

    def matmul(self, side: int) -> float:
        return float(self._module.flops_per_second(side, self._precision))

    def flops(self, _: None) -> float:
        """Of training on one image."""
        return float(self._module.flops_of(self._workload))

    def epoch(self, data: str) -> float:
        """Train for one, and return the test accuracy."""
        prepared, size = PreparedData.open(Path(data)), self._workload.batch_size
        (images, labels), test = prepared.split("train"), prepared.split("test")
        loop = self._make(steps := len(labels) // size)
        loop.train(np.array(images[: steps * size]), np.array(labels[: steps * size]))
        return float((loop.logits(test.images).argmax(axis=1) == test.labels).mean())


def serve(make: Callable[[], object]) -> None:
    """Answer each request with the method that it names."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print too
    refuse_others(os.environ["KERAS_BACKEND"], runs_own_code=False)
    contender = make()
    for line in sys.stdin:
        ((name, argument),) = json.loads(line).items()
        print(json.dumps(getattr(contender, name)(argument)), file=answers, flush=True)


if __name__ == "__main__":
    serve(lambda: Contender(*sys.argv[1:]))
