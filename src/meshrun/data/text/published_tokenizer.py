"""Read a tokenizer's files as transformers' AutoTokenizer does, which takes seconds to import."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer
from tokenizers.implementations.byte_level_bpe import ByteLevelBPETokenizer

from meshrun.data.text.encoding import DEFINITION, SETTINGS
from meshrun.data.text.tokenizer import Tokenizer, id_in
from meshrun.errors import InputError

Find = Callable[[str], Path | None]  # a file by its name, if there is one

# Where no file names a special token, transformers' class for the model does, by one of these.
_USUAL = {
    "bos_token": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]"),
    "eos_token": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]"),
    "unk_token": ("[UNK]", "<unk>"),
    "sep_token": ("[SEP]",),
    "pad_token": ("[PAD]", "<pad>"),
    "cls_token": ("[CLS]",),
    "mask_token": ("[MASK]", "<mask>"),
}
_KEPT = ("chat_template", "model_max_length", "split_special_tokens")
_OF_BERT = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_OF_A_TOKEN = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_published(name: str, find: Find) -> Tokenizer | None:
    """None if the files hold no tokenizer that the `tokenizers` library reads."""
    if not (file := find(DEFINITION) or find("vocab.txt") or find("vocab.json")):
        return None
    merges = find("merges.txt") if file.name == "vocab.json" else None
    if file.name == "vocab.json" and not merges:
        return None
    settings, model = _read(find(SETTINGS)), _read(find("config.json"))
    if "added_tokens_decoder" not in settings:  # which has replaced this file
        settings |= _read(find("special_tokens_map.json"))
    try:
        library = _library(file, merges)
        family = f"{model.get('model_type')} {settings.get('tokenizer_class')}".lower()
        if family.startswith("llama gpt2tokenizer"):
            # SmolLM: transformers 5 splits words as that class does, whatever tokenizer.json says.
            library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        _configure(library, settings)
        specials = _specials(library, settings, model)
        if merges and "roberta" in family:
            end, start = ((x, library.get_vocab()[x]) for x in ("</s>", "<s>"))
            library.post_processor = processors.RobertaProcessing(end, start, True, False)
        kept = {key: settings[key] for key in _KEPT if key in settings}
        return Tokenizer.of(name, library, kept | specials)
    except Exception as error:  # the library raises Exception itself
        raise InputError(f"tokenizer: cannot read {file} as a tokenizer: {error!s:.300}.") from None


def _read(file: Path | None) -> dict[str, Any]:
    try:
        document = json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise InputError(f"tokenizer: {file} is damaged: {error}.") from None
    if not isinstance(document, dict):
        raise InputError(f"tokenizer: {file} should hold a map.")
    return document


def _library(file: Path, merges: Path | None) -> tokenizers.Tokenizer:
    if merges:
        made = ByteLevelBPETokenizer(str(file), str(merges))
        made.add_special_tokens(
            [x for usual in _USUAL.values() for x in usual if made.token_to_id(x) is not None]
        )
        return tokenizers.Tokenizer.from_str(made.to_str())
    if file.name == "vocab.txt":
        return tokenizers.Tokenizer.from_str(BertWordPieceTokenizer(str(file)).to_str())
    return tokenizers.Tokenizer.from_file(str(file))


def _configure(library: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Where the two files disagree, tokenizer_config.json counts."""
    if isinstance(library.normalizer, normalizers.BertNormalizer):
        for key in settings.keys() & _OF_BERT:
            setattr(library.normalizer, _OF_BERT[key], settings[key])
    spaced = settings.get("add_prefix_space")
    if isinstance(library.pre_tokenizer, pre_tokenizers.ByteLevel) and spaced is not None:
        library.pre_tokenizer.add_prefix_space = spaced
    if isinstance(library.model, tokenizers.models.BPE):
        library.model.dropout = None  # it would give other ids each time
    added = settings.get("added_tokens_decoder", {})
    for at in sorted(added, key=int):
        if library.token_to_id(added[at]["content"]) is None:
            flags = {key: added[at][key] for key in _OF_A_TOKEN if key in added[at]}
            library.add_tokens([AddedToken(added[at]["content"], **flags)])


def _specials(
    library: tokenizers.Tokenizer, settings: Mapping[str, Any], model: Mapping[str, Any]
) -> dict[str, str]:
    """Each by its key. One that the settings name is added to the library, if that lacks it."""
    added = {at: token.content for at, token in library.get_added_tokens_decoder().items()}
    specials = {}
    for key, usual in _USUAL.items():
        if key in settings:
            token = settings[key]["content"] if isinstance(settings[key], dict) else settings[key]
        else:
            at = id_in(model, f"{key}_id")
            known = (token for token in usual if token in added.values())
            token = added[at] if at in added else next(known, None)
        if token:
            specials[key] = token
    library.add_special_tokens([x for x in specials.values() if x not in added.values()])
    return specials
