"""Build one of transformers' models of text, with the head that the objective needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from meshrun.errors import InputError
from meshrun.formats.text_task import CAUSAL_LM, CLASSIFICATION, MASKED_LM, TextTask
from meshrun.models.torch import built, storage
from meshrun.models.torch.from_transformers.loading import Loader, for_export

_HEADS = {
    CAUSAL_LM: ("AutoModelForCausalLM", "causal language model"),
    MASKED_LM: ("AutoModelForMaskedLM", "masked language model"),
    CLASSIFICATION: ("AutoModelForSequenceClassification", "text classifier"),
}
_POSITIONS = "max_position_embeddings"
_EXAMPLE = 16  # tokens


def build(
    model: Mapping[str, Any], shape: Sequence[int], classes: int, task: TextTask
) -> built.Built:
    name, (auto, noun) = model["id"], _HEADS[task.objective]
    loader = Loader(model, getattr(transformers, auto), noun)
    published, is_pretrained = loader.published(), built.is_pretrained(model)
    labels, is_retokenised = None if task.is_language_model else classes, not task.is_models_own
    with torch.device("meta"):
        after_padding = _counts_from_padding(loader.from_seed(loader.config(published, labels)))

    ids: dict[str, Any] = {}
    if is_retokenised and not is_pretrained:
        ids = _of_tokenizer(published.get_text_config(), task, after_padding)
    elif not (task.is_language_model or after_padding):
        ids = {"pad_token_id": task.pad_id}  # a decoder classifies at the last token that is not it
    config = loader.config(published, labels, _for_text_part(published, ids))
    of_text = config.get_text_config()
    _check_fits(model, of_text, task, after_padding)

    if is_pretrained:
        module, fresh = loader.pretrained(config)
        head = loader.head(module, fresh)
        warnings = built.unloaded(name, fresh, head)
    else:
        module, warnings = loader.from_seed(config), []
        head, fresh = loader.head(module, []), list(module.state_dict())
        if is_retokenised and storage.has_values.get():
            _embed_padding(module.get_input_embeddings())
    example = torch.zeros(2, min(task.context, _EXAMPLE), dtype=torch.int64)
    with loader.explained():
        stored, facts = for_export(module, fresh, example)
    facts |= {"auto_class": auto, "tied": sorted(getattr(module, "all_tied_weights_keys", ()))}
    facts["imposed_tokenizer"] = _imposed_tokenizer(config.model_type)
    for each in module.modules():  # only now, so that an exported model generates with its cache
        if getattr(getattr(each, "config", None), "use_cache", False):
            each.config.use_cache = False
    pad_id = getattr(of_text, "pad_token_id", None)
    return built.Built(
        module,
        head=head,
        config=stored,
        revision=loader.source.commit,
        warnings=warnings,
        for_export=facts,
        pad_id=pad_id if pad_id in range(task.vocabulary) else None,
    )


def _imposed_tokenizer(family: str) -> str | None:
    """The class that AutoTokenizer takes for this family, whatever a folder's files say."""
    from transformers.models.auto import tokenization_auto as auto

    is_imposed = family in getattr(auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())
    name = auto.TOKENIZER_MAPPING_NAMES.get(family)
    return name if is_imposed and name != "TokenizersBackend" else None


def _counts_from_padding(module: Any) -> bool:
    """RoBERTa's first position has the number after the padding's id."""
    return any(
        path.endswith("position_embeddings") and getattr(each, "padding_idx", None) is not None
        for path, each in module.named_modules()
    )


def _of_tokenizer(config: Any, task: TextTask, after_padding: bool) -> dict[str, Any]:
    values = {
        "vocab_size": task.vocabulary,
        "pad_token_id": task.pad_id,
        "bos_token_id": task.end_id,  # in a stream, it also comes before each document
        "eos_token_id": task.end_id,
        "mask_token_id": task.mask_id,
    }
    if after_padding:
        values[_POSITIONS] = getattr(config, _POSITIONS) + task.pad_id - config.pad_token_id
    return values


def _for_text_part(config: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that it has, as changes to a configuration that may describe other parts too."""
    part = config.get_text_config()
    values = {key: value for key, value in values.items() if hasattr(part, key)}
    return next(({key: values} for key, each in vars(config).items() if each is part), values)


def _check_fits(model: Mapping[str, Any], config: Any, task: TextTask, after_padding: bool) -> None:
    name, is_pretrained = model["id"], built.is_pretrained(model)
    if task.vocabulary > (size := getattr(config, "vocab_size", task.vocabulary)):
        what = f"tokenizer: {task.tokenizer} has" if task.tokenizer else "dataset: its ids need"
        advice = "Raise model.config.vocab_size."
        if is_pretrained:
            advice = "Use the model's own tokenizer, or start from the seed with `weights: none`."
        raise InputError(
            f"{what} {task.vocabulary:,} tokens, and {name} has embeddings for {size:,}. {advice}"
        )
    positions = getattr(config, _POSITIONS, None) or 0  # 0 or -1 where there is no limit
    most = positions - (config.pad_token_id + 1 if after_padding else 0)
    if positions > 0 and task.context > most:
        key = config.attribute_map.get(_POSITIONS, _POSITIONS)
        advice = "" if is_pretrained else f", or raise model.config.{key}"
        raise InputError(
            f"context: {task.context:,} is beyond the {most:,} tokens that {name} takes, by {key} "
            f"in its config.json. Set context to at most {most}{advice}."
        )


def _embed_padding(embedding: Any) -> None:
    """Another tokenizer may pad with a token that texts have too, such as the end token. Its
    embedding would start at 0 and never train."""
    if getattr(embedding, "padding_idx", None) is not None:
        with torch.no_grad():
            embedding.weight[embedding.padding_idx].normal_(0, embedding.weight.std().item())
        embedding.padding_idx = None
