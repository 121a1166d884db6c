from functools import partial

import jax
import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras import layers

from meshrun.engines import jax_kernels
from meshrun.engines.jax_rewrites import replacements
from meshrun.models.torch.graph import products
from meshrun.models.torch.graph.windows import Window

pytestmark = pytest.mark.usefixtures("mesh_of_eight")
PADDINGS = st.sampled_from(["same", "valid"])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def assert_same_maths(layer, method, *inputs):
    assert_alike(getattr(layer, method), replacements(layer)[method], *inputs)


def assert_alike(plain, rewritten, *inputs):
    random = np.random.default_rng(0)

    def outputs_and_gradients(function):
        @jax.jit
        def both(*inputs):
            outputs, pull_back = jax.vjp(function, *inputs)
            return outputs, *pull_back(
                np.cos(np.arange(outputs.size, dtype="f")).reshape(outputs.shape)
            )

        return both(*arrays)

    # Few distinct values, so that windows have ties.
    arrays = [random.integers(-2, 3, shape).astype("float32") for shape in inputs]
    for expected, found in zip(*map(outputs_and_gradients, (plain, rewritten)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def assert_same_conv(shape, *arguments):
    layer = layers.Conv2D(3, *arguments, kernel_initializer="zeros")
    layer.build(shape)
    assert_same_maths(layer, "convolution_op", shape, layer.kernel.shape)


@settings(max_examples=10)
@given(size=pairs(9, 14), stride=pairs(2, 3), taps=pairs(1, 3), padding=PADDINGS)
@example(size=(28, 28), stride=(2, 2), taps=(3, 3), padding="same")
@example(size=(7, 9), stride=(1, 2), taps=(2, 1), padding="same")
def test_strided_convolution(size, stride, taps, padding):
    assert_same_conv((2, *size, 2), (stride[0] * taps[0], stride[1] * taps[1]), stride, padding)


@settings(max_examples=8)
@given(size=pairs(5, 9), kernel=pairs(1, 5), padding=PADDINGS)
def test_grey_convolution(size, kernel, padding):
    assert_same_conv((2, *size, 1), kernel, 1, padding)


@settings(max_examples=4)
@given(size=pairs(3, 7), stride=pairs(1, 3), padding=PADDINGS)
def test_pointwise_convolution(size, stride, padding):
    assert_same_conv((2, *size, 4), 1, stride, padding)


def test_dense_layer_on_sequences():
    layer = layers.Dense(3, kernel_initializer=keras.initializers.Constant(np.eye(4, 3) + 1))
    layer.build((2, 5, 4))
    assert_same_maths(layer, "call", (2, 5, 4))


@settings(max_examples=8)
@given(pairs(7, 10), pairs(1, 3), pairs(1, 3), st.tuples(pairs(0, 2), pairs(0, 2)), pairs(1, 3))
def test_depthwise_convolution_of_a_traced_module(size, kernel, strides, padding, dilation):
    forms = jax_kernels.convolve, jax_kernels.on_cpu
    convolutions = (partial(form, window=Window(strides, padding, dilation)) for form in forms)
    assert_alike(*convolutions, (2, *size, 3), (*kernel, 1, 3))


def test_patches_of_a_traced_module():
    window = Window((2, 3), ((0, 0), (0, 0)), (1, 1))
    forms = (partial(form, window=window) for form in (jax_kernels.convolve, jax_kernels.on_cpu))
    assert_alike(*forms, (2, 7, 10, 3), (2, 3, 3, 4))


@pytest.mark.parametrize("given", [{"strides": 2, "padding": "same"}, {"dilation_rate": (2, 1)}])
def test_depthwise_layer(given):
    layer = layers.DepthwiseConv2D(3, activation="tanh", bias_initializer="ones", **given)
    layer.build((2, 8, 9, 4))
    assert_same_maths(layer, "call", (2, 8, 9, 4))


@settings(max_examples=8)
@given(size=pairs(4, 11), window=pairs(1, 4))
@example(size=(11, 11), window=(2, 2))
def test_max_pooling_with_ties(size, window):
    assert_same_maths(layers.MaxPooling2D(window), "call", (2, *size, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv2D(4, 3, 2),
        lambda: layers.Conv2D(4, 2, 2, groups=2),
        lambda: layers.MaxPooling2D(3, 2),
        lambda: layers.MaxPooling2D(2, padding="same"),
        lambda: layers.MaxPooling2D(2, data_format="channels_first"),
    ],
)
def test_other_settings_are_left_alone(make):
    layer = make()
    layer(keras.Input((8, 8, 4)))
    assert replacements(layer) == {}


@pytest.mark.parametrize(("causal", "key_heads", "scale"), [(True, 2, None), (False, 4, 0.3)])
def test_an_accelerators_attention_is_the_plain_one(causal, key_heads, scale):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=(2, n, 5, 8)).astype("f") for n in (4, key_heads, key_heads)]
    plain, fused = (
        lambda *x, attend=attend: attend(*x, None, 0.0, causal, scale=scale, enable_gqa=True)
        for attend in (products.attention, jax_kernels.attend)
    )
    np.testing.assert_allclose(jax.jit(fused)(*inputs), jax.jit(plain)(*inputs), atol=1e-5)
