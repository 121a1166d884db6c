"""Small configurations of transformers' families of text, with each head that they have."""

import tempfile
from collections.abc import Iterator
from typing import Any

import transformers

from meshrun.formats.text_task import CAUSAL_LM, CLASSIFICATION, MASKED_LM, TextTask
from meshrun.models.torch import building, text_trials
from meshrun.models.torch.preprocessing import WrappedText

CONTEXT, VOCABULARY, CLASSES = 32, 50, 4
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = {"intermediate_size": 48}
_DECODER = {**_ENCODER, "num_key_value_heads": 2}
FAMILIES: dict[str, tuple[dict[str, Any], list[str]]] = {
    "gpt2": ({}, [CAUSAL_LM, CLASSIFICATION]),
    "llama": (_DECODER, [CAUSAL_LM, CLASSIFICATION]),
    "qwen2": (_DECODER | {"tie_word_embeddings": True}, [CAUSAL_LM, CLASSIFICATION]),
    "qwen3": (_DECODER | {"head_dim": 16}, [CAUSAL_LM, CLASSIFICATION]),
    "bert": (_ENCODER, [MASKED_LM, CLASSIFICATION, CAUSAL_LM]),
    "roberta": (_ENCODER, [MASKED_LM, CLASSIFICATION, CAUSAL_LM]),
    "distilbert": ({"hidden_dim": 48}, [MASKED_LM, CLASSIFICATION]),
}


def names() -> Iterator[str]:
    return (f"{family}-{head}" for family, (_, heads) in FAMILIES.items() for head in heads)


def configuration(family: str, objective: str, **changes: Any) -> Any:
    """With weights large enough that attention is far from uniform."""
    own, heads = FAMILIES[family]
    if objective == CAUSAL_LM and MASKED_LM in heads:
        own = own | {"is_decoder": True}
    common = {"max_position_embeddings": 2 * CONTEXT, "initializer_range": 0.2}
    return transformers.AutoConfig.for_model(family, **_SIZES | own | common | changes)


def task(objective: str, **changes: Any) -> TextTask:
    """Its rows are padded, with the end token."""
    ids = {"vocabulary": VOCABULARY, "pad_id": 2, "end_id": 2, "mask_id": 3}
    tokenizer = {"tokenizer": "words", "tokenizer_sha256": None, "is_models_own": False}
    rows = {"objective": objective, "context": CONTEXT, "packing": False}
    return TextTask.from_json(ids | tokenizer | rows | changes)


def built(name: str, *, packing: bool = False) -> tuple[WrappedText, TextTask]:
    """As an experiment builds it, from the seed."""
    family, _, objective = name.partition("-")
    text = task(objective, packing=packing)
    outputs = VOCABULARY if text.is_language_model else CLASSES
    with tempfile.TemporaryDirectory() as folder:
        configuration(family, objective).save_pretrained(folder)
        model = {"name": "transformers", "id": folder, "weights": "none"}
        made = building.build(model, [CONTEXT], outputs, 0, text)
    return text_trials.checked(made, text, outputs), text
