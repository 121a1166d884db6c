"""Keras's random layers and `keras.random`, drawing from each example's key.

A layer runs its own code, so its arguments mean what they mean in Keras. Only the source of its
numbers changes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import keras
from keras import layers, ops
from keras.src import backend
from keras.src.backend.common import global_state

from meshrun import randomness
from meshrun.errors import InputError
from meshrun.models.interface import Tensor
from meshrun.models.keras import draws
from meshrun.models.keras.augmentation import augment, to_hsv
from meshrun.models.keras.interception import Replacements, replaced
from meshrun.models.keras.warping import warp

Function = Callable[..., Any]
_ImageLayer = layers.RandomFlip.__base__  # what all image layers extend; Keras does not export it
# Keras's other image layers mix a batch's examples, or draw once for them all.
IMAGE_LAYERS = (
    *(layers.RandomFlip, layers.RandomCrop, layers.RandomErasing),
    *(layers.RandomRotation, layers.RandomZoom, layers.RandomTranslation, layers.RandomShear),
    *(layers.RandomBrightness, layers.RandomContrast, layers.RandomSaturation, layers.RandomHue),
    *(layers.RandomColorJitter, layers.RandomColorDegeneration, layers.RandomGrayscale),
    *(layers.RandomInvert, layers.RandomSharpness),
)
_OTHER_DISTRIBUTIONS = ("beta", "binomial", "categorical", "gamma", "shuffle", "truncated_normal")


def is_from_keras(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.src.layers.")


class Draws:
    """The randomness of one call of a model. `keys` is None outside training."""

    def __init__(
        self,
        keys: Tensor,
        fused: Callable[[Function], Function] = lambda f: f,
        by_place: bool = False,
    ) -> None:
        """With `by_place`, dropout does not depend on how far a text is padded."""
        self.keys, self._fused, self._by_place = keys, fused, by_place
        self._layers: list[keras.Layer] = []  # those being called, the innermost last
        self._counts = Counter[str]()  # by each layer's path
        self._refusal: InputError | None = None
        self.drawing: set[keras.Layer] = set()  # those that drew, and all around them

    def copy(self, keys: Tensor = None) -> "Draws":
        """It draws what this would draw next. `keys` must have the same values."""
        other = Draws(self.keys if keys is None else keys, self._fused, self._by_place)
        other._layers, other._counts = list(self._layers), self._counts.copy()
        return other

    def follow(self, copy: "Draws") -> None:
        """Go on after what a copy has drawn."""
        self._counts = copy._counts

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            with replaced(self._replacements()):
                yield
        except Exception:
            if self._refusal:  # Keras has buried it among the layer's arguments
                raise self._refusal from None
            raise

    def _replacements(self) -> Replacements:
        return {
            (keras.Layer, "__call__"): self._call,
            (layers.RandomFlip, "get_random_transformation"): lambda *_, **__: None,
            (layers.RandomFlip, "transform_images"): self._flip,
            (layers.RandomCrop, "get_random_transformation"): _fixed_window,
            (layers.RandomCrop, "transform_images"): self._crop,
            (backend.ops.image, "affine_transform"): self._affine_transform,
            (backend.ops.image, "rgb_to_hsv"): _rgb_to_hsv,
            (backend.random, "dropout"): self._dropout,
            (backend.random, "uniform"): self._uniform,
            (backend.random, "normal"): self._normal,
            (backend.random, "randint"): self._randint,
            (keras.random.SeedGenerator, "next"): partial(self._lacking, "a seed of its own"),
            **{
                (backend.random, name): partial(self._lacking, f"keras.random.{name}")
                for name in _OTHER_DISTRIBUTIONS
            },
        }

    def _call(self, call: Function, layer: keras.Layer, /, *args: Any, **named: Any) -> Any:
        if self.keys is None and layer._seed_generators and is_from_keras(layer):
            named["training"] = False
        context = global_state.get_global_attribute("current_call_ctx")
        training = context and context.get_value("training")
        self._layers.append(layer)
        try:
            return call(layer, *args, **named)
        finally:
            self._layers.pop()
            # Keras 3.16 lets `base(x, training=False)` switch off every later layer as well.
            if context:
                context.set_value("training", training)

    def _refuse(self, fault: str) -> NoReturn:
        layer = self._layers[-1]
        self._refusal = InputError(
            f"model: the random layer {layer.name} ({type(layer).__name__}) {fault}"
        )
        raise self._refusal

    def _lacking(self, what: str, /, *_: Any, **__: Any) -> NoReturn:
        self._check_layer()
        self._refuse(
            f"uses {what}, which would give other numbers on other devices. Use keras.random's "
            "uniform, normal, randint or dropout."
        )

    def _check_layer(self) -> None:
        layer = self._layers[-1]
        known = next(kind for kind in type(layer).__mro__ if kind.__module__.startswith("keras."))
        if issubclass(known, _ImageLayer) and known not in (_ImageLayer, *IMAGE_LAYERS):
            names = ", ".join(sorted(kind.__name__ for kind in IMAGE_LAYERS))
            self._refuse(f"would differ between devices. Remove it. These work: {names}.")
        if self.keys is None:
            self._refuse("draws numbers outside training too. Draw only `if training`.")

    def _salt(self, shape: Sequence[Any]) -> int:
        """For a draw of this shape."""
        self._check_layer()
        if not len(shape) or shape[0] != self.keys.shape[0]:
            self._refuse(
                f"draws the shape {tuple(shape)} for {self.keys.shape[0]} examples, and would "
                "differ between devices. Start the shape with the batch (in a noise_shape, with "
                "None), so that each example has its own numbers."
            )
        self.drawing.update(self._layers)
        path = self._layers[-1].path
        self._counts[path] += 1  # a layer that is used twice draws twice
        return randomness.key(path, self._counts[path])

    def _drawn(self, distribution: Function, shape: Sequence[Any]) -> Tensor:
        if self.keys is None and isinstance(self._layers[-1], _ImageLayer):
            return ops.zeros(shape, "float32")  # some draw outside training, and use none of it
        salt, shape = self._salt(shape), [int(length) for length in shape]
        draw = partial(distribution, count=math.prod(shape[1:]), salt=salt)
        return ops.reshape(self._fused(draw)(self.keys), shape)

    def _uniform(
        self,
        _: Function,
        shape: Sequence[Any],
        minval: Any = 0.0,
        maxval: Any = 1.0,
        dtype: str | None = None,
        seed: Any = None,
    ) -> Tensor:
        drawn = self._drawn(draws.uniform, shape)
        return ops.cast(drawn * _exact(maxval - minval) + _exact(minval), dtype or "float32")

    def _normal(
        self,
        _: Function,
        shape: Sequence[Any],
        mean: Any = 0.0,
        stddev: Any = 1.0,
        dtype: str | None = None,
        seed: Any = None,
    ) -> Tensor:
        drawn = self._drawn(draws.normal, shape)
        return ops.cast(drawn * _exact(stddev) + _exact(mean), dtype or "float32")

    def _randint(
        self,
        _: Function,
        shape: Sequence[Any],
        minval: Any,
        maxval: Any,
        dtype: str | None = None,
        seed: Any = None,
    ) -> Tensor:
        drawn = ops.floor(self._drawn(draws.uniform, shape) * _exact(maxval - minval))
        return ops.add(ops.cast(drawn, dtype or "int32"), minval)

    def _dropout(
        self, _: Function, inputs: Tensor, rate: float, noise_shape: Any = None, seed: Any = None
    ) -> Tensor:
        wanted = [None] * len(inputs.shape) if noise_shape is None else list(noise_shape)
        if len(wanted) != len(inputs.shape):
            self._refuse("needs a noise_shape that starts with None, with an entry a dimension.")
        shape = [
            int(full if n is None else n) for n, full in zip(wanted, inputs.shape, strict=True)
        ]
        drop = partial(draws.dropout, rate=rate, mask_shape=shape[1:], salt=self._salt(shape))
        return self._fused(partial(drop, by_place=self._by_place))(inputs, self.keys)

    def _flip(
        self, _: Function, layer: Any, images: Tensor, transformation: Any, training: bool = True
    ) -> Tensor:
        """Keras would flip both ways or neither, where its documentation promises either."""
        images = ops.cast(images, layer.compute_dtype)
        if not training:
            return images
        flip = layer.mode.replace("horizontal_and_vertical", "both")
        change = partial(augment, salt=self._salt(images.shape), flip=flip)
        return _channels_last(self._fused(change), layer.data_format, images, self.keys)

    def _crop(
        self, crop: Function, layer: Any, images: Tensor, transformation: Any, training: bool = True
    ) -> Tensor:
        """Keras would take the same window of the whole batch, which no example's key can."""
        if transformation is not None:
            return crop(layer, images, transformation, training)
        images, batch = ops.cast(images, layer.compute_dtype), images.shape[0]
        for axis, size in [(layer.height_axis, layer.height), (layer.width_axis, layer.width)]:
            start = keras.random.randint((batch, 1), 0, images.shape[axis] - size + 1)
            shape = [batch, 1, 1, 1]
            shape[axis] = size
            places = ops.reshape(start + ops.arange(size, dtype="int32"), shape)
            images = ops.take_along_axis(images, places, axis=4 + axis)
        return images

    def _affine_transform(
        self, original: Function, images: Tensor, transform: Tensor, *args: Any, **named: Any
    ) -> Tensor:
        if not isinstance(self._layers[-1], IMAGE_LAYERS):
            return original(images, transform, *args, **named)
        data_format = named.pop("data_format")
        return _channels_last(self._fused(partial(warp, **named)), data_format, images, transform)


def _fixed_window(
    window: Function, layer: Any, data: Any, training: bool = True, seed: Any = None
) -> tuple[int, int] | None:
    """A RandomCrop's, or None where Keras would draw it."""
    shape = (data["images"] if isinstance(data, dict) else data).shape
    fits = shape[layer.height_axis] > layer.height and shape[layer.width_axis] > layer.width
    return None if training and fits else window(layer, data, training, seed)


def _rgb_to_hsv(_: Function, images: Tensor, data_format: str | None = None) -> Tensor:
    """Keras's own gives wrong hues under XLA, after a layer that interpolates."""
    if data_format != "channels_first":
        return to_hsv(images)
    return ops.moveaxis(to_hsv(ops.moveaxis(images, -3, -1)), -1, -3)


def _exact(number: Any) -> Any:
    return number if isinstance(number, int | float) else ops.cast(number, "float32")


def _channels_last(change: Function, data_format: str, images: Tensor, other: Tensor) -> Tensor:
    if data_format == "channels_last":
        return change(images, other)
    return ops.transpose(change(ops.transpose(images, [0, 2, 3, 1]), other), [0, 3, 1, 2])
