import keras
import numpy as np
import pytest

from meshrun.config.experiment import KINDS
from meshrun.engines.interface import Clock
from meshrun.training import optimizers

pytestmark = pytest.mark.usefixtures("mesh_of_eight")
START, *GRADIENTS = np.random.default_rng(0).normal(size=(6, 7)).astype("float32")


def ours(settings):
    weight, slots = START, [np.zeros(7, "float32")] * settings.slots
    for done, gradient in enumerate(GRADIENTS):
        clock = Clock(np.int32(done), np.float32(settings.learning_rate))
        weight, slots = optimizers.update(settings.model_dump(), weight, gradient, slots, clock)
    assert len(slots) == settings.slots
    return weight


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9, "weight_decay": 0.1}),
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("rmsprop", {"rho": 0.8, "epsilon": 0.01}),
        ("rmsprop", {"momentum": 0.5}),
        ("adam", {"beta_1": 0.8, "epsilon": 0.01}),
        ("adam", {"beta_1": 0.0}),
        ("adamw", {"weight_decay": 0.5}),
    ],
)
def test_they_take_the_steps_that_keras_takes(name, keys):
    keys = {"learning_rate": 0.1, **keys}
    theirs = keras.Variable(START)
    optimizer = keras.optimizers.get({"class_name": name, "config": keys})
    for gradient in GRADIENTS:
        optimizer.apply([gradient], [theirs])
    np.testing.assert_allclose(ours(KINDS["optimizer"][name](name=name, **keys)), theirs, atol=1e-6)


def test_coupled_decay_passes_through_the_momentum_as_in_pytorch():
    weight, buffer = START, 0
    for gradient in GRADIENTS:
        buffer = 0.9 * buffer + gradient + 0.2 * weight
        weight = weight - 0.1 * buffer
    keys = {"learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.2, "coupled_decay": True}
    np.testing.assert_allclose(
        ours(KINDS["optimizer"]["sgd"](name="sgd", **keys)), weight, atol=1e-6
    )
