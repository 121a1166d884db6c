"""A model is written and read a variable at a time."""

import tracemalloc

import keras
import numpy as np
import pytest

from meshrun.lazy import LazyArrays
from meshrun.models.keras import building
from meshrun.models.keras.initial import initial_value
from meshrun.models.torch.graph import stored

pytestmark = pytest.mark.usefixtures("mesh_of_eight")
WIDTH, LAYERS = 1000, 10
WHOLE = 4 * LAYERS * WIDTH**2


@pytest.fixture
def peak(tmp_path_factory):
    tiny = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    tiny.save(tmp_path_factory.mktemp("imports") / "tiny.keras")  # the first imports libraries
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def test_a_keras_file_is_never_whole_in_memory_and_plain_keras_loads_it(tmp_path, peak):
    with building.unallocated():
        x = inputs = keras.Input((WIDTH,))
        for _ in range(LAYERS):
            x = keras.layers.Dense(WIDTH)(x)
        model = keras.Model(inputs, x)
    variables = {variable.path: variable for variable in model.weights}
    weights = LazyArrays(variables, lambda path: initial_value(variables[path], 0))
    building.save(model, weights, file := tmp_path / "model.keras")
    loaded, values = building.load(file)
    assert peak() < WHOLE / 2
    assert all(variable._value is None for variable in (*model.weights, *loaded.weights))
    assert list(tmp_path.iterdir()) == [file]
    plain = keras.saving.load_model(file).get_weights()
    for written, ours, theirs in zip(weights.values(), values, plain, strict=True):
        assert np.array_equal(written, ours)
        assert np.array_equal(written, theirs)
    assert np.array_equal(values[0][400:], initial_value(model.weights[0], 0, (slice(400, None),)))


def test_nor_is_a_modules_file(tmp_path, peak):
    names = list(map(str, range(LAYERS)))
    tensors = LazyArrays(names, lambda name: np.full((WIDTH, WIDTH), int(name), "float32"))
    stored.write(tmp_path / "model.npz", {}, tensors)
    file = stored.ModuleFile(tmp_path / "model.npz")
    assert [file.tensors[name].mean() for name in file.paths] == list(range(LAYERS))
    assert peak() < WHOLE / 2
