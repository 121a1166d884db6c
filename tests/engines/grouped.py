"""`grouped.py ENGINE` prints how far the gradients of grouped convolutions on a mesh are off."""

import json
import sys
from pathlib import Path

import numpy as np

from meshrun import engines
from meshrun.engines.interface import Clock, State
from meshrun.engines.starting import Options
from meshrun.sharding.plan import Layout
from meshrun.training.imports import refuse_others

LAYOUT = Layout("cpu", {"data": 2, "model": 2}, ["data"], 6)  # 4 devices do not divide the batch
SPECS = [[], [None, None, None, "model"], [None, None, None, "data"]]
GROUPS = (2, 8)


class Sums:
    """Each kernel's gradient is then a sum of pixels."""

    def loss(self, kernels, others, batch):
        from keras import ops

        loss = sum(ops.sum(ops.conv(batch["x"], kernel)) for kernel in kernels)
        return loss, (ops.stop_gradient(loss), [])

    def update(self, state, gradients, figures, clock, shards):
        return state._replace(trainable=list(gradients)), figures


def expected(x, groups):
    sums = [[x[:, i : i + 3, j : j + 3].sum((0, 1, 2)) for j in range(3)] for i in range(3)]
    return np.reshape(sums, (3, 3, groups, -1)).swapaxes(2, 3).repeat(8 // groups, axis=3)


def main(name):
    refuse_others(engines.ENGINES[name].keras_backend, runs_own_code=False)
    engine = engines.start(name, LAYOUT, Options(Path("compiled"), True, cores=1))
    x = np.random.default_rng(0).random((6, 5, 5, 8), "float32")
    cases = [(groups, spec) for groups in GROUPS for spec in SPECS]
    kernels = [engine.place(np.ones((3, 3, 8 // n, 8), "float32"), spec) for n, spec in cases]
    clock = Clock._make(engine.feed(np.zeros((), kind), []) for kind in ("int32", "float32"))
    given = State(kernels, [], []), {"x": engine.feed(x, LAYOUT.batch_spec)}, clock
    gradients = engine.compile_step(Sums(), *given)(*given)[0].trainable
    ratios = (engine.fetch(g) / expected(x, n) for g, (n, _) in zip(gradients, cases, strict=True))
    print(json.dumps([float(np.abs(ratio - 1).max()) for ratio in ratios]))


if __name__ == "__main__":
    main(sys.argv[1])
