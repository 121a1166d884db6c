"""`pointwise.py ENGINE` prints how far the gradients of strided 1x1 convolutions are off."""

import json
import sys
from pathlib import Path

import numpy as np

from meshrun import engines
from meshrun.engines.interface import Clock, State
from meshrun.engines.starting import Options
from meshrun.sharding.plan import Layout
from meshrun.training.imports import refuse_others

LAYOUT = Layout("cpu", {"data": 1}, ["data"], 4)
SHAPE, FILTERS = (64, 64, 7), 48


class Sums:
    """A Keras layer and a traced module's operation. Each gradient is a sum of pixels."""

    def __init__(self, engine):
        import keras

        from meshrun.models.keras.model import KerasModel

        layer = keras.layers.Conv2D(FILTERS, 1, strides=2, padding="same", use_bias=False)
        self.model = KerasModel(keras.Sequential([keras.Input(SHAPE), layer]), engine)

    def loss(self, kernels, others, batch):
        from keras import ops

        from meshrun.models.torch.graph.interpreter import Node, execute
        from meshrun.models.torch.graph.layouts import channels_first, channels_last, plain

        y = self.model.apply((kernels[:1], []), [batch["x"]], None, False).value
        x, weight = plain(channels_first(batch["x"])), ops.transpose(kernels[1], (3, 2, 0, 1))
        args = [x, weight, None, [2, 2], [0, 0], [1, 1], False, [0, 0], 1]
        node = Node("y", "convolution.default", [], {}, "float32", None, "", "")
        loss = ops.sum(y + channels_last(execute(node, args, {})))
        return loss, (ops.stop_gradient(loss), [])

    def update(self, state, gradients, figures, clock, shards):
        return state._replace(trainable=list(gradients)), figures


def main(name):
    refuse_others(engines.ENGINES[name].keras_backend, runs_own_code=False)
    engine = engines.start(name, LAYOUT, Options(Path("compiled"), True, cores=2))
    x = np.random.default_rng(0).random((4, *SHAPE), "float32")
    kernels = [engine.place(np.ones((1, 1, SHAPE[-1], FILTERS), "float32"), []) for _ in range(2)]
    clock = Clock._make(engine.feed(np.zeros((), kind), []) for kind in ("int32", "float32"))
    given = State(kernels, [], []), {"x": engine.feed(x, LAYOUT.batch_spec)}, clock
    gradients = engine.compile_step(Sums(engine), *given)(*given)[0].trainable
    expected = x[:, ::2, ::2].sum((0, 1, 2), "float64")[:, None]
    print(json.dumps([float(np.abs(engine.fetch(g) / expected - 1).max()) for g in gradients]))


if __name__ == "__main__":
    main(sys.argv[1])
