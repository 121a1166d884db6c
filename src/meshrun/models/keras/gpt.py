"""A transformer for text, of Keras's own layers and operations, so that plain Keras loads it.

Its blocks normalise their inputs and have no biases. A language model's logits use the embedding.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from meshrun.formats.text_task import CAUSAL_LM, MASKED_LM, TextTask
from meshrun.models.keras.small_cnns import Rate

if TYPE_CHECKING:
    import keras

_DEVIATION = 0.02


def gpt(
    input_shape: tuple[int, ...],
    num_classes: int,
    layers: Annotated[int, 1, 256] = 4,
    heads: Annotated[int, 1, 256] = 4,
    width: Annotated[int, 2, 32768] = 128,
    dropout: Rate = 0,
    positions: Literal["rotary", "learned"] = "rotary",
    activation: Literal["squared_relu", "gelu"] = "squared_relu",
    attention: Literal["auto", "causal", "full"] = "auto",
    *,
    text: TextTask,
) -> "keras.Model":
    """It takes rows of any length, up to `context` where its positions are learned."""
    import keras
    from keras import ops

    causal = attention == "causal" or (attention == "auto" and text.objective != MASKED_LM)
    _check(width, heads, positions, causal, text)

    def dense(x: Any, units: int, name: str, deviation: float = _DEVIATION) -> Any:
        initial = keras.initializers.RandomNormal(stddev=deviation)
        return keras.layers.Dense(units, use_bias=False, kernel_initializer=initial, name=name)(x)

    def normalised(x: Any, name: str) -> Any:
        return keras.layers.LayerNormalization(epsilon=1e-5, center=False, name=name)(x)

    def dropped(x: Any, name: str) -> Any:
        return keras.layers.Dropout(dropout, name=f"{name}_dropout")(x) if dropout else x

    def embedding(kind: Any, rows: int, name: str) -> Any:
        return kind(
            rows,
            width,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=_DEVIATION),
            name=name,
        )

    tokens = keras.Input((None,), dtype="int32", name="tokens")
    is_text = ops.greater_equal(tokens, 0)
    places = ops.cumsum(ops.ones_like(tokens[:1, :]), axis=1) - 1
    table = embedding(keras.layers.ReversibleEmbedding, text.vocabulary, "embedding")
    x = table(ops.maximum(tokens, 0))
    rotated = _rotation(places, width // heads, x.dtype) if positions == "rotary" else None
    if not rotated:
        x = x + embedding(keras.layers.Embedding, input_shape[0], "position_embedding")(places)
    x = dropped(ops.cast(x, "float32"), "embedding")  # the sum of the blocks stays in float32
    # Padding follows the text, so causal attention never sees it.
    visible = None if causal else ops.expand_dims(ops.expand_dims(is_text, 1), 1)
    last = _DEVIATION / (2 * layers) ** 0.5  # as in GPT-2, so that depth leaves the sum's size
    for block in (f"block_{number}" for number in range(layers)):
        # Each head's query, key and value lie together, so that a mesh splits them by head.
        y = dense(normalised(x, f"{block}_attention_norm"), 3 * width, f"{block}_attention_in")
        query, key, value = ops.split(
            keras.layers.Reshape((-1, heads, 3 * width // heads))(y), 3, -1
        )
        query, key = (rotated(query), rotated(key)) if rotated else (query, key)
        y = ops.dot_product_attention(query, key, value, mask=visible, is_causal=causal)
        y = dense(keras.layers.Reshape((-1, width))(y), width, f"{block}_attention_out", last)
        x = x + dropped(y, f"{block}_attention")
        y = dense(normalised(x, f"{block}_mlp_norm"), 4 * width, f"{block}_mlp_in")
        y = ops.gelu(y, approximate=False) if activation == "gelu" else ops.square(ops.relu(y))
        x = x + dropped(dense(y, width, f"{block}_mlp_out", last), f"{block}_mlp")
    x = normalised(x, "final_norm")
    if text.is_language_model:
        return keras.Model(tokens, table(x, reverse=True), name="gpt")
    weights = ops.expand_dims(ops.cast(is_text, "float32"), -1)
    mean = ops.sum(x * weights, axis=1) / ops.maximum(ops.sum(weights, axis=1), 1.0)
    initial = keras.initializers.RandomNormal(stddev=_DEVIATION)
    logits = keras.layers.Dense(num_classes, kernel_initializer=initial, name="logits")(mean)
    return keras.Model(tokens, logits, name="gpt")


def _check(width: int, heads: int, positions: str, causal: bool, text: TextTask) -> None:
    if width % heads:
        raise ValueError("heads should divide width.")
    if positions == "rotary" and width // heads % 2:
        raise ValueError("with rotary positions, width ÷ heads should be even.")
    if text.objective == CAUSAL_LM and not causal:
        raise ValueError("with full attention it would see the token that it is to predict.")


def _rotation(places: Any, size: int, dtype: str) -> Any:
    """Rotary positions (Su et al., arXiv:2104.09864). A head's two halves are the pairs."""
    from keras import ops

    frequencies = 10_000 ** -np.linspace(0, 1, size // 2, endpoint=False)
    signed = np.concatenate([-frequencies, frequencies]).astype("float32")
    angles = ops.expand_dims(ops.expand_dims(ops.cast(places, "float32"), -1), -1) * signed
    cos, sin = ops.cast(ops.cos(angles), dtype), ops.cast(ops.sin(angles), dtype)
    return lambda x: x * cos + ops.roll(x, size // 2, -1) * sin
