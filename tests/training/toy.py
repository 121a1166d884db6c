"""A model and an objective that meshrun has never heard of: `toy.py ENGINE FOLDER` trains them.

The model is no Keras model, and the data has no images and no labels. A row is a sequence, of
which only the first few positions count, so rows differ in weight as rows of text do.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from meshrun import engines
from meshrun.engines.starting import Options
from meshrun.formats.record import Settings
from meshrun.formats.run_folder import RunFolder
from meshrun.models.interface import Output
from meshrun.objectives.interface import Objective, Sum
from meshrun.sharding.plan import PlacedVariable, Plan
from meshrun.training.imports import refuse_others

BATCH, RATE, DECAY = 8, 0.2, 0.01
START = np.array([0.5, -1, 2], "float32")
SETTINGS = Settings.from_json(
    {
        "seed": 0,
        "batch_size": BATCH,
        "epochs": 3,
        "repeat": 1,
        "optimizer": {"name": "sgd", "learning_rate": RATE, "weight_decay": 0},
        "schedule": {"name": "constant"},
        "keep": "best",
        "monitor": "validation_near",
        "log_every": 5,
    }
)


def sequences(count, seed):
    """Half of the rows are empty, so some devices and some microbatches get nothing to count."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 5, 3)).astype("float32")
    lengths = random.integers(1, 6, count) * random.integers(2, size=count)
    mask = (np.arange(5) < lengths[:, None]).astype("float32")
    return {"x": x, "y": x @ np.array([1, 2, 3], "float32"), "mask": mask}


TRAIN, VALIDATION = sequences(40, 0), sequences(13, 1)


class Linear:
    trainable = (SimpleNamespace(path="w", shape=(3,), dtype="float32", constraint=None),)
    non_trainable = ()
    flops, lengths = 0, ()

    def initial_value(self, variable, part=()):
        return START[part]

    def apply(self, weights, inputs, keys, training):
        ((w,), _), (x,) = weights, inputs
        from keras import ops

        return Output(ops.sum(x * w, axis=-1), [], DECAY * ops.sum(w * w))

    def unsettled(self, weights, calls):
        return []

    def save(self, weights, path):
        np.save(path.with_name("w.npy"), weights["w"])


class MaskedSquares(Objective):
    inputs = ("x",)
    metrics = ("loss", "near")

    def sums(self, output, batch, training):
        from keras import ops

        squares, mask = ops.square(output - batch["y"]), batch["mask"]
        near = ops.cast(squares < 0.25, "float32")
        return [Sum(ops.sum(each * mask, 1), ops.sum(mask, 1)) for each in (squares, near)]

    def summary(self, output, batch):
        return output


def main(name, path):
    refuse_others(engines.ENGINES[name].keras_backend, runs_own_code=False)
    variables = [PlacedVariable("w", [3], 4, True, [None], [3])]
    plan = Plan("cpu", {"data": 2}, ["data"], BATCH, variables, 0, accumulate=2)
    engine = engines.start(name, plan, Options(path / "cache", True))

    from meshrun.training.components import Components
    from meshrun.training.heartbeat import Heartbeat
    from meshrun.training.loop import Trainer

    components = Components(Linear(), MaskedSquares(), TRAIN, VALIDATION)
    Trainer(engine, plan, SETTINGS, components).train(RunFolder(path), Heartbeat())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
