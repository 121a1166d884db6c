"""Run in a process of its own: `exercise.py ENGINE OUTPUT`. It notes what the engine does."""

import pickle
import sys
from pathlib import Path

import numpy as np

from meshrun import engines
from meshrun.engines.interface import Batch, Clock, Options, State
from meshrun.sharding.plan import Layout

# Three axes that count, one that does not, and one along which the batch is copied.
LAYOUT = Layout("cpu", {"a": 2, "one": 1, "b": 2, "c": 2}, ["c", "one", "a"], 8)
SPECS = [[None, None], ["b", None], [["c", "a"], "b"], ["one", ["b", "a"]]]
VALUE = np.arange(64, dtype="float32").reshape(8, 8)
AUGMENT = {"flip": "horizontal", "crop": 0.6}
CLASS_WEIGHTS = np.array([0.5, 1, 2], "float32")
OPTIMIZER = {"name": "adamw", "beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.01, "weight_decay": 0.1}


def awkward_model():
    """What is easily right on one device and wrong on several."""
    import keras
    from keras import layers

    drop = layers.Dropout(0.3, name="drop")
    pixels = keras.Input((6, 6, 1))
    x = layers.RandomFlip(name="flip")(layers.Rescaling(1 / 255)(pixels))
    x = layers.Conv2D(4, 3, activity_regularizer="l2", kernel_regularizer="l1", name="conv")(x)
    x = drop(layers.BatchNormalization(name="norm")(drop(x)))
    x = layers.Flatten()(layers.BatchNormalization(trainable=False, name="frozen")(x))
    x = layers.Dense(8, kernel_constraint=keras.constraints.MaxNorm(0.5), name="hidden")(x)
    x = layers.BatchNormalization(name="hidden_norm")(layers.ReLU()(x))
    return keras.Model(pixels, layers.Dense(3, name="logits")(x))


def compilations(name):
    if name != "torch_xla":
        return None
    from torch_xla.debug import metrics

    return metrics.metric_data("CompileTime")[0]


def main(name, output):
    engine = engines.start(name, LAYOUT, Options(output.parent / "cache", True))
    from meshrun.models import building
    from meshrun.models.derived import DerivedModel
    from meshrun.models.initial import initial_value
    from meshrun.training.program import ClassifierProgram

    def held(array):
        return [engine.fetch(shard) for shard in engine.shards(array)]

    sharding = engines.ENGINES[name].shards_weights
    notes = {"batch": held(engine.feed(VALUE, LAYOUT.batch_spec)), "losses": [], "compiled": []}
    notes["tiles"] = [held(engine.place(VALUE, spec)) for spec in SPECS if sharding]
    with building.unallocated():
        model = DerivedModel(
            awkward_model(), None, engine.mean_over_replicas, engine.fused, AUGMENT
        )

    def place(variable, factor=1):
        spec = SPECS[2] if sharding and variable.path == "hidden/kernel" else []
        return engine.place(initial_value(variable, 0) * factor, spec)

    slots = [place(variable, 0) for variable in model.trainable for _ in range(2)]
    state = State(list(map(place, model.trainable)), list(map(place, model.non_trainable)), slots)
    random, step = np.random.default_rng(0), None
    for done in range(6):
        fields = [((8, 6, 6, 1), 256, "uint8"), (8, 3, "int32"), (8, 2**31, "int32")]
        values = (random.integers(high, size=size, dtype=kind) for size, high, kind in fields)
        batch = Batch._make(engine.feed(value, LAYOUT.batch_spec) for value in values)
        # The first values are also constants of the graph, which they must not be taken for.
        scalars = np.array(done, "int32"), np.array(0.1 / (1 + done), "float32")
        clock = Clock._make(engine.feed(value, []) for value in scalars)
        if step is None:
            step = engine.compile_step(
                ClassifierProgram(model, OPTIMIZER, 0.1, CLASS_WEIGHTS), state, batch, clock
            )
            forward = engine.compile_forward(
                lambda ours, others, inputs: model.predict(ours, others, *inputs), state, batch[:1]
            )
        state, figures = step(state, batch, clock)
        notes["losses"].append(engine.fetch(figures)[0])
        notes["logits"] = engine.fetch(forward(state.trainable, state.non_trainable, batch[:1]))
        notes["compiled"].append(compilations(name))
    kernel = [variable.path for variable in model.trainable].index("hidden/kernel")
    notes["kernel"] = held(state.trainable[kernel]), held(state.slots[2 * kernel + 1])
    output.write_bytes(pickle.dumps(notes))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
