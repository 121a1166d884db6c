"""Run in a process of its own: `exercise.py ENGINE OUTPUT`. It notes what the engine does."""

import pickle
import sys
from pathlib import Path

import numpy as np

from meshrun import engines
from meshrun.engines.interface import Clock, State
from meshrun.engines.starting import Options
from meshrun.sharding.plan import Layout
from meshrun.training.imports import refuse_others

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


def short_model():
    import keras
    from keras import layers

    class Check(layers.Layer):
        def call(self, x):
            assert keras.backend.standardize_dtype(x.dtype) == self.compute_dtype
            short_model.types.append(self.compute_dtype)
            return x

    short_model.types, pixels = [], keras.Input((6, 6, 1))
    x = layers.Conv2D(4, 2, 2, name="conv")(layers.Rescaling(1 / 255)(pixels))
    x = Check(autocast=False)(layers.BatchNormalization(name="norm")(x))
    x = layers.Dropout(0.2, name="drop")(layers.Flatten()(layers.MaxPooling2D(2)(x)))
    return keras.Model(pixels, layers.Dense(3, name="logits")(x))


def compilations(name):
    if name != "torch_xla":
        return None
    from torch_xla.debug import metrics

    return metrics.metric_data("CompileTime")[0]


def main(name, output):
    refuse_others(engines.ENGINES[name].keras_backend, runs_own_code=False)
    engine = engines.start(name, LAYOUT, Options(output.parent / "cache", True))
    from meshrun.models.keras import building
    from meshrun.models.keras.initial import initial_value
    from meshrun.models.keras.model import KerasModel
    from meshrun.objectives.classification import Classification
    from meshrun.training.accumulation import Stepper
    from meshrun.training.optimizers import Numbers, Optimizer
    from meshrun.training.program import StepProgram
    from meshrun.training.scoring import outputs_of

    def held(array):
        return [engine.fetch(shard) for shard in engine.shards(array)]

    sharding, only_fsdp = engines.ENGINES[name].shards_weights, engines.ENGINES[name].only_fsdp
    notes = {"batch": held(engine.feed(VALUE, LAYOUT.batch_spec)), "losses": [], "compiled": []}
    notes["tiles"] = [held(engine.place(VALUE, spec)) for spec in SPECS if sharding]

    def wrapped(make, *more, precision="float32"):
        with building.unallocated(), building.computing_in(precision):
            return KerasModel(make(), engine, *more)

    def program(model, *settings):
        objective = Classification("abc", *settings)
        optimizer = Optimizer(OPTIMIZER, model.trainable, -1, engine.kernels().get("adam"))
        return StepProgram(model, objective, optimizer, engine.mean_over_replicas)

    def loss_in(figures):
        total, weight = engine.fetch(figures)[:2]
        return total / weight

    def spec_of(variable):
        if only_fsdp:
            return [list(LAYOUT.mesh)] if variable.path.startswith("hidden") else []
        return SPECS[2] if sharding and variable.path == "hidden/kernel" else []

    def place(variable, factor=1):
        return engine.place(initial_value(variable, 0) * factor, spec_of(variable))

    def first_state(model):
        slots = [place(variable, 0) for variable in model.trainable for _ in range(2)]
        return State(
            list(map(place, model.trainable)), list(map(place, model.non_trainable)), slots
        )

    model = wrapped(awkward_model, AUGMENT)
    state, random, step, batches = first_state(model), np.random.default_rng(0), None, []
    for done in range(6):
        fields = [((8, 6, 6, 1), 256, "uint8"), (8, 3, "int32"), (8, 2**31, "int32")]
        values = (random.integers(high, size=size, dtype=kind) for size, high, kind in fields)
        batch = {
            name: engine.feed(x, LAYOUT.batch_spec)
            for name, x in zip(["images", "labels", "keys"], values, strict=True)
        }
        batches.append(batch)
        # The first values are also constants of the graph, which they must not be taken for.
        scalars = np.array(done, "int32"), Numbers.packed(OPTIMIZER, learning_rate=0.1 / (1 + done))
        clock = Clock._make(engine.feed(value, []) for value in scalars)
        if step is None:
            step = engine.compile_step(program(model, 0.1, CLASS_WEIGHTS), state, batch, clock)
            forward = engine.compile_forward(outputs_of(model, ["images"]), state, batch)
        state, figures = step(state, batch, clock)
        notes["losses"].append(loss_in(figures))
        notes["logits"] = engine.fetch(forward(state.trainable, state.non_trainable, batch))
        notes["compiled"].append(compilations(name))
    kernel = [variable.path for variable in model.trainable].index("hidden/kernel")
    notes["kernel"] = held(state.trainable[kernel]), held(state.slots[2 * kernel + 1])

    model = wrapped(short_model, precision="bfloat16")
    state, specs = first_state(model), [(v, spec_of(v)) for v in model.trainable]
    step = Stepper(engine, program(model), 2, specs)
    with engine.tracing(output.parent):
        for _ in range(2):
            state, figures = step(state, batches[:2], clock)
            notes.setdefault("halved", []).extend(map(loss_in, figures))
    notes["type"] = short_model.types[-1]
    notes["master"] = engine.fetch(state.trainable[0])
    notes["traces"] = [path.name for path in output.parent.rglob("*.*") if path.stat().st_size]
    output.write_bytes(pickle.dumps(notes))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
