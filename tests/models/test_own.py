"""A user's own model: what it may be, and how its mistakes are told."""

import sys
import textwrap
import zipfile
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from meshrun import InputError
from meshrun.models import code, own
from meshrun.models.keras import building, factory
from meshrun.models.keras.initial import initial_value
from meshrun.models.keras.model import KerasModel
from tests.photos import write

TOP = """\
import keras
from keras import layers

class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight((), "ones", name="gain")
    def call(self, x):
        return x * self.gain

class Net(keras.Model):
    def __init__(self, classes, **kwargs):
        super().__init__(**kwargs)
        self.classes, self.flat, self.out = classes, layers.Flatten(), layers.Dense(classes)
    def call(self, x):
        return self.out(self.flat(x))
    def get_config(self):
        return super().get_config() | {"classes": self.classes}

def halve(x):
    return x / 2

def stack(shape, *more):
    return keras.Sequential([keras.Input(shape), layers.Flatten(), *more])

def build(shape, classes):
"""
MODEL = {"name": "my_models:build"}
LAMBDAS = """\
import functools
import numpy as np
from keras import ops
shift, sizes, act = np.arange(16, dtype="float32") / 16, {"cut": (1, 9)}, ops.tanh
def inner(x, gain=3, *, more=0.5):
    return act(halve(x) * gain) + more
two = [layers.Lambda(lambda x: x * 2), layers.Lambda(lambda x: x - 1)]
return stack(
    shape,
    *two,
    *(layers.Lambda(lambda x, k=k: ops.add(x * k, shift)) for k in (0.5, 0.75)),
    layers.Lambda(inner, arguments={"gain": 2}),
    layers.Lambda(functools.partial(inner, more=-0.25)),
    layers.Lambda(lambda x: inner(x)[:, slice(*sizes["cut"])], output_shape=lambda s: (s[0], 8)),
    layers.Lambda(lambda x, training=None: x * (2 if training is False else 1)),
    layers.Dense(classes, activation=lambda x: x * classes),
)
"""


@pytest.fixture
def define(tmp_path, monkeypatch, mesh_of_eight):
    monkeypatch.setattr(own, "folder", tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield lambda body: (tmp_path / "my_models.py").write_text(TOP + textwrap.indent(body, "    "))
    sys.modules.pop("my_models", None)


@pytest.fixture
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("run") / "model.keras"


@pytest.mark.parametrize(
    "body",
    [
        "return stack(shape, Gain(), layers.Lambda(halve), layers.Dense(classes))",
        "return stack(shape, layers.Dense(classes, kernel_initializer='orthogonal'))",
        "return keras.Sequential([layers.RandomFlip(), layers.Flatten(), layers.Dense(classes)])",
        "return Net(classes)",
        "return stack(shape, layers.Dense(classes, name='probabilities'))",
        "x = keras.Input(shape)\nreturn keras.Model(x, Net(classes)(Gain()(x)))",
        LAMBDAS,
    ],
)
def test_any_kind_of_model_is_saved_and_loaded_as_it_computes(define, file, body):
    define(body)
    factory.describe(MODEL, (4, 4, 1), 3)
    model = building.build(MODEL, (4, 4, 1), 3)
    weights = {variable.path: initial_value(variable, 0) for variable in model.weights}
    images = np.arange(32, dtype="float32").reshape(2, 4, 4, 1) / 32

    def outputs(model, weights):
        return KerasModel(model).apply((weights, []), [images], None, training=False).value

    building.save(building.build(MODEL, (4, 4, 1), 3), weights, file)
    loaded = outputs(*building.load(file))
    np.testing.assert_allclose(
        loaded, keras.ops.softmax(outputs(model, weights.values())), atol=1e-6
    )
    with zipfile.ZipFile(file) as saved:
        assert b"__lambda__" not in saved.read("config.json")


def test_a_lambda_is_taken_from_the_code_and_never_guessed(define, file):
    body = "return stack(shape, layers.Lambda(lambda x: x * 2), layers.Dense(3))"
    define(body)
    model = building.build(MODEL, (4, 4, 1), 3)
    weights = {variable.path: initial_value(variable, 0) for variable in model.weights}
    building.save(model, weights, file)
    define(f"# a remark\n{body}")
    building.load(file)
    define(body.replace("* 2", "* 3"))
    with pytest.raises(InputError, match=r"my_models\.py has changed"):
        building.load(file)


@pytest.mark.parametrize(
    ("body", "precision"),
    [
        ("return stack(shape, layers.Dense(3, 'softmax'))", "float32"),
        ("return stack(shape, layers.Dense(3), layers.Activation('softmax'))", "float32"),
        ("return stack(shape, keras.Sequential([layers.Dense(3), layers.Softmax()]))", "float32"),
        ("return stack(shape, layers.Dense(3), layers.Lambda(keras.ops.softmax))", "float32"),
        (
            "m = stack(shape, layers.Dense(3))\n"
            "return keras.Model(m.inputs[0], keras.ops.softmax(m.outputs[0]))",
            "float32",
        ),
        ("m = Net(3)\nm.out.activation = keras.activations.softmax\nreturn m", "float32"),
        (
            "return stack(shape, layers.Dense(3, 'softmax'), layers.Identity(dtype='float32'))",
            "bfloat16",
        ),
    ],
)
def test_a_final_softmax_trains_on_its_logits_however_sure(define, body, precision):
    define(body)
    factory.describe(MODEL, (4, 4, 1), 3)
    settings = SimpleNamespace(
        model=MODEL, precision=precision, seed=0, augment=None, rewrites=False, remat=None
    )
    data = SimpleNamespace(image_shape=(4, 4, 1), classes="abc")
    model, _ = factory.create(settings, data, None, None, cut_trunk=False)
    kernel, bias = weights = list(map(model.initial_value, model.trainable))
    images, keys = np.arange(32, dtype="float32").reshape(2, 4, 4, 1) * 8, np.zeros(2, "int32")
    for training in (True, False):
        logits = model.apply((weights, []), [images], keys, training).value
        expected = images.reshape(2, 16) @ kernel + bias
        np.testing.assert_allclose(logits, expected, atol=1e-3 if precision == "float32" else 4)


def test_weights_that_the_builder_loads_are_the_initial_ones(define, tmp_path):
    donor = keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(3)]
    )
    donor.save_weights(file := tmp_path / "donor.weights.h5")
    define(
        f"model = stack(shape, layers.Dense(3))\nmodel.load_weights({str(file)!r})\nreturn model"
    )
    kernel = building.build(MODEL, (4, 4, 1), 3).weights[0]
    assert (initial_value(kernel, 0) == donor.get_weights()[0]).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return None", "should return a Keras model"),
        ("return stack(shape, layers.Dense(10))", r"should give \(None, 3\)"),
        ("return stack((28, 28, 1), layers.Dense(3))", "Use input_shape"),
        ("return stack(shape, layers.Dense(3, 'sigmoid'))", "remove the sigmoid"),
        (
            "return stack(shape, layers.Dense(3, 'softmax'), layers.Reshape([1, 3]), "
            "layers.Flatten())",
            "whatever follows the softmax",
        ),
        (
            "d = layers.Dense(3)\nd.build((1, 3))\n"
            "return stack(shape, layers.Dense(3), layers.Lambda(lambda x: d(x)))",
            r"my_models.py, line 28, uses a Dense",
        ),
        ("return stack(shape, layers.Dropout(0.1, (1, 16)), layers.Dense(3))", "random layer"),
        (
            "return keras.Sequential([layers.RandomCrop(2, 2), layers.Flatten(), layers.Dense(3)])",
            r"Follow it with layers.Resizing\(2, 2,",
        ),
        ("return stack(shape, layers.Dense(3, trainable=False))", "no trainable weights"),
        (
            "class Inner(Gain): pass\nreturn stack(shape, Inner(), layers.Dense(3))",
            "top of a module",
        ),
    ],
)
def test_a_model_that_would_fail_later_is_refused_at_once(define, body, message):
    define(body)
    with pytest.raises(InputError, match=message):
        factory.describe(MODEL, (4, 4, 1), 3)


def test_a_wrong_function_or_argument_is_named(define):
    define("pass")
    with pytest.raises(InputError, match="Did you mean 'build'"):
        factory.describe({"name": "my_models:biuld"}, (4, 4, 1), 3)
    with pytest.raises(InputError, match="unexpected keyword argument 'width'"):
        factory.describe(MODEL | {"width": 2}, (4, 4, 1), 3)


def test_an_error_inside_keras_is_told_with_the_users_line(define):
    define("return layers.Dense(-classes)")
    with pytest.raises(ValueError) as caught:
        factory.describe(MODEL, (4, 4, 1), 3)
    assert own.explain(caught.value).endswith(
        "my_models.py, line 26, in build\n    return layers.Dense(-classes)"
    )


def test_the_code_of_a_model_is_all_that_it_imports_from_the_workspace(tmp_path):
    files = {
        "nets/__init__.py": b"",
        "nets/big.py": b"\xef\xbb\xbfimport keras\r\nfrom . import parts\r\n",
        "nets/parts.py": b"def f():\n    from blocks import block\n",
        "blocks.py": b"import nets.big\n",
    }
    write(tmp_path, files | {"nets/unused.py": b"", "notes.py": b"("})
    assert code.code_of("nets.big:build", tmp_path) == files
    write(tmp_path, {"blocks.py": b"x = 1\ndef block(:\n"})
    with pytest.raises(InputError, match=r"blocks.py, line 2\n +def block\(:"):
        code.code_of("nets.big:build", tmp_path)
