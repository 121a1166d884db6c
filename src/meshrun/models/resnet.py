"""ResNet-50 as torchvision and timm build it, with their layers' names.

Unlike `keras.applications.ResNet50`, a block strides in its 3x3 convolution.
"""

from typing import TYPE_CHECKING, Any

from meshrun.models.small_cnns import initializers

if TYPE_CHECKING:
    import keras

Tensor = Any
_BLOCKS = (3, 4, 6, 3)


def resnet50(input_shape: tuple[int, ...], num_classes: int) -> "keras.Model":
    import keras
    from keras import layers

    pixels = keras.Input(input_shape, name="pixels")
    x = layers.Rescaling(1 / 255)(pixels)
    x = layers.ReLU()(_conv_and_norm(x, 64, 7, 2, "conv1", "bn1"))
    # After ReLU, padding with zeros is as good as padding with minus infinity.
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, blocks in enumerate(_BLOCKS):
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            x = _bottleneck(x, 64 * 2**stage, stride, f"layer{stage + 1}_{block}")
    x = layers.GlobalAveragePooling2D()(x)
    logits = layers.Dense(num_classes, kernel_initializer=initializers("he")[1], name="logits")(x)
    return keras.Model(pixels, logits, name="resnet50")


def _bottleneck(x: Tensor, width: int, stride: int, name: str) -> Tensor:
    from keras import layers

    y = layers.ReLU()(_conv_and_norm(x, width, 1, 1, f"{name}_conv1", f"{name}_bn1"))
    y = layers.ReLU()(_conv_and_norm(y, width, 3, stride, f"{name}_conv2", f"{name}_bn2"))
    # With a scale of zero, each block starts as the identity.
    y = _conv_and_norm(y, 4 * width, 1, 1, f"{name}_conv3", f"{name}_bn3", scale="zeros")
    if stride > 1 or x.shape[-1] != 4 * width:
        x = _conv_and_norm(x, 4 * width, 1, stride, f"{name}_downsample_0", f"{name}_downsample_1")
    return layers.ReLU()(layers.Add()([x, y]))


def _conv_and_norm(
    x: Tensor, filters: int, size: int, stride: int, conv: str, norm: str, scale: str = "ones"
) -> Tensor:
    from keras import layers

    if stride > 1 and size > 1:  # Keras's `same` would pad one side more than the other
        x = layers.ZeroPadding2D(size // 2)(x)
    padding, kernel = "valid" if stride > 1 else "same", initializers("he")[0]
    x = layers.Conv2D(
        filters, size, stride, padding, use_bias=False, kernel_initializer=kernel, name=conv
    )(x)
    return layers.BatchNormalization(
        momentum=0.9, epsilon=1e-5, gamma_initializer=scale, name=norm
    )(x)
