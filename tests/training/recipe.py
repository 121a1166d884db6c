"""`recipe.py ENGINE FOLDER` trains a small network with every key of the recipe, twice.

It is sharded where the engine can do that, and takes its batches in microbatches of unequal
weight. The second run has other numbers, and the first one's compiled step.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from meshrun import engines
from meshrun.engines.starting import Options
from meshrun.formats.run_folder import RunFolder
from meshrun.models.interface import Output, PlainVariable
from meshrun.sharding.plan import PlacedVariable, Plan
from meshrun.training.imports import refuse_others
from tests.training import toy

SHAPES = {"hidden/kernel": (3, 6), "hidden/bias": (6,), "last/kernel": (6, 1), "last/bias": (1,)}
RANDOM = np.random.default_rng(0)
START = {path: RANDOM.normal(size=shape).astype("float32") for path, shape in SHAPES.items()}
OPTIMIZER = {
    "name": "muon",
    "learning_rate": 0.05,
    "momentum": 0.9,
    "nesterov": False,
    "exclude": "last",
    "beta_1": 0.9,
    "beta_2": 0.99,
    "epsilon": 1e-12,
    "weight_decay": 0.3,
    "decay": "matrices",
    "clip_norm": 8.0,
    "learning_rate_factors": [{"match": "last", "factor": 0.5}],
}
FIRST = replace(
    toy.SETTINGS,
    epochs=None,
    steps=13,
    validate_every=4,
    keep="last",
    average=0.8,
    optimizer=OPTIMIZER,
    schedule={"name": "cosine", "warmup": 0, "floor": 0.2},
)
_OTHERS = {"learning_rate": 0.1, "momentum": 0.5, "weight_decay": 0.1, "clip_norm": 6.0}
SECOND = replace(FIRST, steps=7, average=0.5, optimizer=OPTIMIZER | _OTHERS)


def forward(numbers, weights, x):
    hidden = numbers.tanh(numbers.matmul(x, weights["hidden/kernel"]) + weights["hidden/bias"])
    return (numbers.matmul(hidden, weights["last/kernel"]) + weights["last/bias"])[..., 0]


class Network(toy.Linear):
    trainable = tuple(PlainVariable(*each) for each in SHAPES.items())

    def initial_value(self, variable, part=()):
        return START[variable.path][part]

    def apply(self, weights, inputs, keys, training):
        from keras import ops

        return Output(forward(ops, dict(zip(SHAPES, weights[0], strict=True)), inputs[0]), [])

    def save(self, weights, path):
        np.savez(path.with_name("weights.npz"), **weights)


def placed(path, shape, shards):
    spec = ["data" if shards and length == 6 else None for length in shape]
    shard = [length // 2 if axis else length for length, axis in zip(shape, spec, strict=True)]
    return PlacedVariable(path, list(shape), 4, True, spec, shard)


def main(name, path):
    refuse_others(engines.ENGINES[name].keras_backend, runs_own_code=False)
    variables = [placed(*each, engines.ENGINES[name].shards_weights) for each in SHAPES.items()]
    plan = Plan("cpu", {"data": 2}, ["data"], toy.BATCH, variables, 2, True, accumulate=2)
    engine = engines.start(name, plan, Options(path / "cache", True))

    from meshrun.training.components import Components
    from meshrun.training.heartbeat import Heartbeat
    from meshrun.training.loop import Trainer

    compilation = None
    for folder, settings in [(path / "first", FIRST), (path / "second", SECOND)]:
        folder.mkdir()
        components = Components(Network(), toy.MaskedSquares(), toy.TRAIN, toy.VALIDATION)
        trainer = Trainer(engine, plan, settings, components)
        trainer.compilation = compilation
        trainer.train(RunFolder(folder), Heartbeat())
        compilation = trainer.compilation


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
