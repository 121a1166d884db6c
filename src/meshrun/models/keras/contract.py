"""What a user's model must be, checked before any training rather than after it."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers
from numpy.typing import NDArray

from meshrun.errors import InputError
from meshrun.formats.text_task import CAUSAL_LM, TextTask
from meshrun.models import own
from meshrun.models.keras import lambdas, trial
from meshrun.models.keras.initial import initial_value
from meshrun.models.keras.random_layers import Draws
from meshrun.models.keras.scopes import OnDemand
from meshrun.models.keras.softmax import ends_in_softmax, last_layer


def _check_is_model(built: Any) -> None:
    if not isinstance(built, keras.Model):
        raise InputError(f"model: the builder should return a Keras model; got {built!r:.80}.")


def for_text(built: Any, text: TextTask) -> keras.Model:
    """A functional model that takes padded rows, and gives `built` the pad token in their place."""
    _check_is_model(built)
    tokens = keras.Input((text.context,), dtype="int32", name="padded_tokens")
    logits = built(keras.ops.where(keras.ops.less(tokens, 0), text.pad_id, tokens))
    return keras.Model(tokens, logits, name="text_model")


def as_graph(built: Any, image_shape: Sequence[int]) -> keras.Model:
    """A functional model, from any kind."""
    _check_is_model(built)
    if isinstance(built, keras.Function):
        return built
    if type(built) is keras.Sequential and built.built:
        return keras.Model(built.inputs[0], built.outputs[0], name=built.name)
    logits = pixels = keras.Input(tuple(image_shape), name="pixels")
    for layer in built.layers if type(built) is keras.Sequential else [built]:
        logits = layer(logits)
    return keras.Model(pixels, logits, name="classifier")


def check(
    model: keras.Model, image_shape: Sequence[int], classes: int, text: TextTask | None = None
) -> None:
    inputs, outputs = ([tuple(x.shape) for x in side] for side in (model.inputs, model.outputs))
    wanted = (None, *image_shape)
    fits = len(inputs) == 1 and len(inputs[0]) == len(wanted)
    if not fits or any(n not in (None, m) for n, m in zip(inputs[0], wanted, strict=True)):
        raise InputError(f"model: it takes {inputs}, and should take {wanted}. Use input_shape.")
    by_token = bool(text and text.is_language_model)
    if outputs != [wanted := (*wanted, classes) if by_token else (None, classes)]:
        each = "token of the vocabulary, at each place" if by_token else "class"
        raise InputError(
            f"model: it gives {outputs}, and should give {wanted}: one logit a {each}. "
            "Use num_classes."
        )
    for path, count in Counter(variable.path for variable in model.weights).items():
        if count > 1:
            raise InputError(
                f"model: {count} variables are called {path}. Give their layers different names."
            )
    for variable in model.weights:
        if variable._value is not None:
            raise InputError(
                f"model: {variable.path} was made outside the builder. Make it inside."
            )
    _check_it_loads(model)
    if trial.may_draw(model):
        _check_it_runs(model, image_shape)
    if text and by_token:
        _check_language_model(model, text)
    elif not ends_in_softmax(model, image_shape) and _gives_probabilities(model, image_shape):
        raise InputError(
            "model: it gives probabilities that are not those of a final Keras softmax. Let it "
            "end in one, or give logits: remove the sigmoid, or whatever follows the softmax."
        )


def _check_language_model(model: keras.Model, text: TextTask) -> None:
    """Two rows differ in their second halves alone."""
    rows, half = np.zeros((2, text.context), "int32"), (text.context + 1) // 2
    rows[1, half:] = text.vocabulary - 1
    outputs = _first_outputs(model, rows)
    if _are_probabilities(outputs):
        raise InputError("model: a language model should give logits. Remove its last softmax.")
    apart = np.abs(outputs[0, :half] - outputs[1, :half]).max()
    if text.objective == CAUSAL_LM and apart > 1e-5 * np.abs(outputs).max():
        raise InputError(
            "model: its logits depend on later tokens, so under causal_lm it would see what it is "
            "to predict. Make its attention causal, or set objective=masked_lm."
        )


def _check_it_runs(model: keras.Model, image_shape: Sequence[int]) -> None:
    trial.call(model, image_shape, training=True)
    try:
        trial.call(model, image_shape, training=False)
    except InputError:
        raise
    except Exception as error:
        for crop in model._flatten_layers():
            if isinstance(crop, layers.RandomCrop):
                raise InputError(
                    f"model: outside training, Keras's RandomCrop ({crop.name}) returns the whole "
                    f"image, which a later layer cannot take. Follow it with layers.Resizing("
                    f"{crop.height}, {crop.width}, crop_to_aspect_ratio=True). The error was: "
                    f"{own.one_line(error):.300}"
                ) from None
        raise


def _gives_probabilities(model: keras.Model, image_shape: Sequence[int]) -> bool:
    last = last_layer(model)
    if type(last) in (layers.Dense, layers.Activation):
        if (name := getattr(last.activation, "__name__", None)) in ("softmax", "sigmoid"):
            return True
        if type(last) is layers.Dense and name == "linear":
            return False
    pixels = np.linspace(0, 255, 2 * math.prod(image_shape), dtype="float32")
    inputs = (pixels > 127).astype("int32") if trial.takes_ids(model) else pixels
    return _are_probabilities(_first_outputs(model, inputs.reshape(2, *image_shape)))


def _first_outputs(model: keras.Model, inputs: NDArray[Any]) -> NDArray[Any]:
    weights = set(map(id, model.weights))
    scope = OnDemand(lambda v: initial_value(v, 0) if id(v) in weights else None, (), False)
    with scope, Draws(None).in_use():
        return np.asarray(keras.ops.convert_to_numpy(model(inputs, training=False)))


def _are_probabilities(outputs: NDArray[Any]) -> bool:
    return bool(outputs.min() >= 0 and np.allclose(outputs.sum(axis=-1), 1, atol=1e-4))


def _check_it_loads(model: keras.Model) -> None:
    try:
        with lambdas.References().in_use():
            config = json.dumps(keras.saving.serialize_keras_object(model))
        if '"__lambda__"' not in config:
            keras.saving.deserialize_keras_object(json.loads(config), lambdas.custom_objects())
            return
    except InputError:
        raise
    except Exception as error:
        while error.__context__:  # each layer above the culprit wraps it in its own config
            error = error.__context__  # type: ignore[assignment]
        raise InputError(
            f"model: Keras could not load it again once saved: {own.one_line(error):.400} Define "
            "custom layers at the top of a module, with **kwargs and get_config."
        ) from None
    raise InputError(
        "model: it holds a lambda that cannot be restored from your own code. Use a function "
        "that is defined at the top of your module."
    )
