"""`blocks.py ENGINE FOLDER CASE...`: steps of whole models, and the same steps block by block.

By block, the weights are also gathered on use, and the logits are computed in parts.
"""

import sys
from itertools import chain
from pathlib import Path

import numpy as np

from meshrun import engines
from meshrun.engines.interface import Clock
from meshrun.engines.starting import Options
from meshrun.formats.text_task import TextTask
from meshrun.sharding import plan as plans
from meshrun.sharding import rules

LAYOUT = plans.Layout("cpu", {"data": 2}, ["data"], 4)
TASK = TextTask.from_json({"objective": "causal_lm", "context": 7, "vocabulary": 11})
OPTIMIZER = {"name": "sgd", "learning_rate": 0.1, "weight_decay": 0}
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(11, size=(4, 8), dtype="int32")
IDS[1, 4:] = -1
TEXT = {"tokens": IDS[:, :-1], "targets": IDS[:, 1:]}
PIXELS = {"images": RANDOM.integers(256, size=(4, 8, 8, 2), dtype="uint8"), "labels": IDS[:, 0] % 3}


def gpt():
    from meshrun.models.keras.gpt import gpt

    return gpt((7,), 11, layers=2, heads=2, width=8, dropout=0.2, text=TASK)


def convolutions():
    """With a nested model, running statistics, penalties, a shared dropout, and a softmax."""
    import keras
    from keras import layers

    x = inner = keras.Input((8, 8, 2))
    dropout = layers.Dropout(0.3)
    for _ in range(3):
        y = layers.Conv2D(2, 3, padding="same", kernel_regularizer="l2")(x)
        y = layers.ActivityRegularization(l2=1e-3)(layers.BatchNormalization()(y))
        x = x + dropout(layers.LeakyReLU()(y)) * 0.5
    pixels = keras.Input((8, 8, 2))
    x = layers.Flatten()(keras.Model(inner, x)(pixels / 255))
    return keras.Model(pixels, layers.Dense(3, activation="softmax")(x))


def subclassed():
    """Its blocks are layers, which get a mask and `training` from Keras alone."""
    import keras
    from keras import layers

    class Mixing(keras.Layer):
        def __init__(self):
            super().__init__()
            self.attention = layers.MultiHeadAttention(1, 4, dropout=0.2)
            self.dropout, self.supports_masking = layers.Dropout(0.2), True

        def build(self, shape):
            self.attention.build(shape, shape)

        def call(self, x):
            return x + self.dropout(self.attention(x, x))

    class Stack(keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding = layers.Embedding(11, 4, mask_zero=True)
            self.mixings, self.head = [Mixing(), Mixing()], layers.Dense(11)

        def call(self, ids):
            x = self.embedding(keras.ops.maximum(ids, 0))
            for mixing in self.mixings:
                x = mixing(x)
            return self.head(x)

    ids = keras.Input((7,), dtype="int32")
    return keras.Model(ids, Stack()(ids))


def recurrent():
    import keras
    from keras import layers

    ids = keras.Input((7,), dtype="int32")
    x = keras.ops.one_hot(ids, 11)
    x = layers.LSTM(4, recurrent_dropout=0.5, return_sequences=True, unit_forget_bias=False)(x)
    return keras.Model(ids, layers.Dense(11)(x))


def steps(engine, build, by_block):
    import keras

    from meshrun.models.keras import building
    from meshrun.models.keras.model import KerasModel
    from meshrun.objectives.classification import Classification
    from meshrun.objectives.language import LanguageModelling
    from meshrun.training.optimizers import Numbers, Optimizer
    from meshrun.training.placement import Placement
    from meshrun.training.program import StepProgram

    keras.utils.clear_session(free_memory=False)
    with building.unallocated():
        built = build()
    of_text = build is not convolutions
    options = {"ends_in_softmax": not of_text, "defers_logits": by_block and of_text}
    model = KerasModel(built, engine, remat=by_block, **options)
    variables = [plans.Variable(v.path, list(v.shape), 4, v.trainable) for v in built.weights]
    shards = by_block and engines.ENGINES[sys.argv[1]].shards_weights
    plan = rules.resolve([LAYOUT], "fsdp" if shards else [], variables, 0)
    state = Placement(engine, plan, model).place(model.initial_value)
    objective = LanguageModelling(0.1) if of_text else Classification(list("abc"), 0, None)
    optimizer = Optimizer(OPTIMIZER, model.trainable, -1)
    program = StepProgram(model, objective, optimizer, engine.mean_over_replicas)
    fields = (TEXT if of_text else PIXELS) | {"keys": np.arange(4, dtype="int32")}
    batch = {name: engine.feed(x, plan.batch_spec) for name, x in fields.items()}
    clock = Clock(engine.feed(np.array(0, "int32"), []), engine.feed(Numbers.packed(OPTIMIZER), []))
    step = engine.compile_step(program, state, batch, clock)
    for _ in range(2):
        state, figures = step(state, batch, clock)
    return [model.flops, *map(engine.fetch, chain([figures], *state))]


def main(name, folder, *cases):
    plans.GATHERED_AT_ONCE = 0
    engine = engines.start(name, LAYOUT, Options(Path(folder), True))
    engine.logits_at_once, calls, block = 60, [], engine.block
    engine.block = lambda *given: calls.append(given[-1]) or block(*given)
    for case in cases:
        whole = steps(engine, globals()[case], False)
        calls.clear()
        for ours, theirs in zip(steps(engine, globals()[case], True), whole, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-6, err_msg=case)
        assert sum(calls) >= 2, (case, calls)


if __name__ == "__main__":
    main(*sys.argv[1:])
