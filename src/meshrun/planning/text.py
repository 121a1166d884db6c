"""Settle what a model of text is built for, and have its data tokenised.

Each error starts with a key of the experiment.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from meshrun import models
from meshrun.config.experiment import Experiment
from meshrun.config.workspace import Workspace
from meshrun.data.text.token_cache import tokens_of
from meshrun.data.text.tokenizer import BYTES, CHARACTERS, END, MASK, Tokenizer, id_in
from meshrun.errors import InputError
from meshrun.files import json_sha256
from meshrun.formats.comparable import IN_THE_TARGETS
from meshrun.formats.prepared import PreparedData
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import CAUSAL_LM, CLASSIFICATION, MASKED_LM, TextTask
from meshrun.formats.tokens import MANIFEST, Tokens
from meshrun.planning.text_models import (
    Limit,
    TextModel,
    local,
    named_tokenizer,
    without_tokenizer,
)
from meshrun.progress import log

DEFAULT_CONTEXT = 128
MAX_VOCABULARY = 2**24  # of ids without a tokenizer. The largest published ones have 2**18
_BUILT_IN = "gpt"
_IDS_AT_ONCE = 2**22


class Tokenised(NamedTuple):
    task: TextTask
    tokenizer: Tokenizer | None
    tokens: Tokens


_known: dict[str, Tokenised] = {}
_said: set[tuple[Workspace, str]] = set()


def check_not_text(config: Experiment) -> None:
    """For an experiment on images."""
    images = f"the data set {config.dataset} has images"
    for key in IN_THE_TARGETS:
        if getattr(config, key) != Experiment.model_fields[key].default:
            what = config.objective if key == "objective" else "this key"
            raise InputError(f"{key}: {what} is for text, and {images}. Leave it out.")
    if config.model["name"] == _BUILT_IN:
        raise InputError(f"model.name: {_BUILT_IN} takes text, and {images}.")


def tokenised(
    config: Experiment, data: PreparedData, workspace: Workspace, tokenizer: Tokenizer | None = None
) -> Tokenised:
    """`tokenizer` stands in for the one that `config` names: a resumed run has its own."""
    _check(config, data)
    key = _key(config, data, workspace, tokenizer)
    if key not in _known or not (_known[key].tokens.folder / MANIFEST).exists():
        _known[key] = _settled(config, data, workspace, tokenizer)
    return _known[key]


def saved_in(run: RunFolder) -> Tokenizer | None:
    return Tokenizer.load(run.tokenizer) if run.tokenizer.is_dir() else None


def tokens_of_run(run: RunFolder, data: PreparedData, workspace: Workspace) -> Tokens | None:
    """From its record and its own tokenizer. None for images."""
    if not (task := run.read_record().text):
        return None
    tokenizer = saved_in(run)
    if (tokenizer and tokenizer.sha256) != task.tokenizer_sha256:
        raise InputError(f"{run.tokenizer} is missing or altered: its checksum is wrong.")
    return tokens_of(workspace, data, tokenizer, task.objective, task.context, task.packing)


def _key(
    config: Experiment, data: PreparedData, workspace: Workspace, tokenizer: Tokenizer | None
) -> str:
    """A program may edit a folder between two runs, so its files' times count."""
    names = [config.tokenizer, config.model.get("id") if _is_transformers(config) else None]
    places = [place for name in names if name and (place := local(name, workspace))]
    files = [file for place in places for file in (place, *place.glob("*")) if file.is_file()]
    return json_sha256(
        [
            config.model_dump(mode="json", include={"model", *IN_THE_TARGETS}),
            [str(workspace.root), data.fingerprint, tokenizer and tokenizer.sha256],
            {str(file): file.stat().st_mtime_ns for file in files},
        ]
    )


def _is_transformers(config: Experiment) -> bool:
    return bool(config.model["name"] == "transformers")


def _check(config: Experiment, data: PreparedData) -> None:
    name, dataset = config.model["name"], f"the data set {config.dataset}"
    if config.objective == CLASSIFICATION and not data.classes:
        labels = "" if data.kind == "tokens" else "Give it a label_column, or for"
        raise InputError(
            f"objective: classification needs labels, and {dataset} has none. "
            f"{labels or 'For'} a language model write `objective: causal_lm`."
        )
    if config.objective == CLASSIFICATION and len(data.classes) == 1:
        raise InputError(
            f"objective: {dataset} has only one class, {data.classes[0]!r}, and a classifier needs "
            "two or more."
        )
    if config.mask_rate and config.objective != MASKED_LM:
        raise InputError(f"mask_rate: it is for {MASKED_LM}, not {config.objective}. Leave it out.")
    is_tuned_head = config.init_from and config.objective == CLASSIFICATION
    if name == _BUILT_IN and config.model.get("freeze") is True and not is_tuned_head:
        raise InputError(
            "model.freeze: `true` trains only the head of a classifier that has an `init_from`. "
            "Leave it out, or write a regular expression of the variables to freeze."
        )
    if config.augment:
        raise InputError(f"augment: it changes images, and {dataset} has text. Leave it out.")
    if name == "timm" or (name in models.MODELS and name != _BUILT_IN):
        raise _only_images("model.name", name, config)
    if not config.packing and (data.kind == "tokens" or data.is_one_text):
        raise InputError(
            f"packing: without it each document is one row, and {dataset} is one long text. "
            "Leave it out."
        )
    if data.kind == "tokens" and config.tokenizer == CHARACTERS:
        raise InputError(
            f"tokenizer: {CHARACTERS} takes its alphabet from the text, and {dataset} has only "
            "ids. Name the tokenizer that made them, or none."
        )


def _only_images(key: str, name: str, config: Experiment) -> InputError:
    return InputError(
        f"{key}: {name} takes only images, and the data set {config.dataset} has text. "
        f"Use {_BUILT_IN}, a transformers model of text, or your own."
    )


def _settled(
    config: Experiment, data: PreparedData, workspace: Workspace, tokenizer: Tokenizer | None
) -> Tokenised:
    model = TextModel.of(config.model, workspace) if _is_transformers(config) else None
    if model and model.takes_only_images:
        raise _only_images("model.id", model.id, config)
    context = _context(config, model)
    packing = config.packing and config.objective != CLASSIFICATION
    if tokenizer := tokenizer or _tokenizer(config, data, model, workspace):
        tokenizer = _completed(tokenizer, config, data, model)
        _check_room(tokenizer, config, context)
    is_own = not tokenizer or bool(model and _is_own(tokenizer, model, workspace))
    if tokenizer and model and not is_own:
        _check_other(tokenizer, model, workspace)
    if model and not tokenizer and config.objective == MASKED_LM:
        _check_mask_id(model)

    tokens = tokens_of(workspace, data, tokenizer, config.objective, context, packing)
    limit = _vocabulary(tokenizer, model)
    _check_ids(tokens, data, limit)
    vocabulary = limit.value if limit else max(map(tokens.largest, tokens.splits)) + 1
    pad_id, end_id, mask_id = _special_ids(tokenizer, model, vocabulary)
    if config.objective == MASKED_LM and mask_id is None:
        mask_id, vocabulary = vocabulary, vocabulary + 1
    task = TextTask(
        objective=config.objective,
        context=context,
        packing=packing,
        vocabulary=vocabulary,
        pad_id=pad_id,
        end_id=end_id,
        mask_id=mask_id,
        tokenizer=tokenizer.name if tokenizer else None,
        tokenizer_sha256=tokenizer.sha256 if tokenizer else None,
        is_models_own=is_own,
        loses_text=(packing and _loses_text(tokenizer, data)) or None,
    )
    _check_rows(task, tokens, data)
    _describe(task, tokens, workspace)
    return Tokenised(task, tokenizer, tokens)


def _loses_text(tokenizer: Tokenizer | None, data: PreparedData) -> bool:
    """As BERT's loses letter case and line breaks. The start of the validation split shows it."""
    if not tokenizer or data.kind != "text":
        return False
    texts = [text for text, _ in islice(data.texts("validation").chunks(2**10), 32)]
    again = (tokenizer.decode(list(map(int, ids))) for ids in tokenizer.ids_of(texts))
    return any(text.strip() != other.strip() for text, other in zip(texts, again, strict=True))


def _context(config: Experiment, model: TextModel | None) -> int:
    if not (model and (limit := model.context)):
        return config.context or DEFAULT_CONTEXT
    if (context := config.context or max(min(DEFAULT_CONTEXT, limit.value), 1)) > limit.value:
        remedy = "" if model.is_pretrained else f", or raise model.config.{limit.key}"
        raise InputError(
            f"context: {context:,} is beyond the {limit.value:,} tokens that the model takes: "
            f"{limit.origin}. Lower it{remedy}."
        )
    return context


def _tokenizer(
    config: Experiment, data: PreparedData, model: TextModel | None, workspace: Workspace
) -> Tokenizer | None:
    name, is_text = config.tokenizer, data.kind != "tokens"
    if name == CHARACTERS:
        return Tokenizer.characters(data.alphabet)
    if name == BYTES or (not name and not model and is_text):
        return Tokenizer.bytes()
    if model and name in (None, model.id):
        if not (own := model.tokenizer(workspace)) and (name or is_text):
            raise without_tokenizer(model.id)
        return own
    return named_tokenizer(name, workspace) if name else None


def _completed(
    tokenizer: Tokenizer, config: Experiment, data: PreparedData, model: TextModel | None
) -> Tokenizer:
    """With the special tokens that the objective needs."""
    joins = config.objective != CLASSIFICATION and data.kind == "text" and not data.is_one_text
    for is_lacking, kind, key, token in (
        (joins and tokenizer.end_id is None, "end", "eos_token", END),
        (config.objective == MASKED_LM and tokenizer.mask_id is None, "mask", "mask_token", MASK),
    ):
        if is_lacking and model and model.is_pretrained:
            raise InputError(
                f"tokenizer: {tokenizer.name} has no {kind} token, which {config.objective} needs, "
                f"and the pretrained {model.id} has learnt none. Choose another model, or start "
                "from the seed with `weights: none`."
            )
        tokenizer = tokenizer.with_token(key, token) if is_lacking else tokenizer
    return tokenizer


def _check_room(tokenizer: Tokenizer, config: Experiment, context: int) -> None:
    is_classifier = config.objective == CLASSIFICATION
    if (tokenizer.room(context) if is_classifier else context + 1 - len(tokenizer.start)) < 1:
        raise InputError(
            f"context: {context} leaves no room for text beside the special tokens of "
            f"{tokenizer.name}. Raise it."
        )


def _is_own(tokenizer: Tokenizer, model: TextModel, workspace: Workspace) -> bool:
    if tokenizer.name == model.id:
        return True
    # A model that meshrun exported has a built-in tokenizer for its own.
    if model.files.commit and tokenizer.name in (CHARACTERS, BYTES):
        return False
    own = model.tokenizer(workspace)
    return own is not None and own.sha256 == tokenizer.sha256


def _check_other(tokenizer: Tokenizer, model: TextModel, workspace: Workspace) -> None:
    """A model from the seed gets as many embeddings as it needs, unless the user has said."""
    limit = model.vocabulary if model.is_pretrained or "vocab_size" in model.changes else None
    if limit and tokenizer.vocabulary > limit.value:
        remedy = "Use the model's own, or start from the seed with `weights: none`"
        raise InputError(
            f"tokenizer: {tokenizer.name} has {tokenizer.vocabulary:,} tokens, which is more than "
            f"the model has: {limit.origin}. {remedy if model.is_pretrained else 'Raise that'}."
        )
    if model.is_pretrained and _is_new(workspace, f"{model.id} {tokenizer.sha256}"):
        log.warning(
            "The tokenizer %s is not among the files of %s. Unless the model was trained with "
            "it, its pretrained embeddings stand for other tokens.",
            *(tokenizer.name, model.id),
        )


def _check_mask_id(model: TextModel) -> None:
    mask_id, limit = id_in(model.config, "mask_token_id"), model.vocabulary
    if mask_id is None or (limit and mask_id >= limit.value):
        raise InputError(
            f"tokenizer: masked_lm needs a mask token, and {model.id} has no tokenizer, and no "
            "mask_token_id within its vocabulary in config.json. Name the tokenizer of these ids."
        )


def _vocabulary(tokenizer: Tokenizer | None, model: TextModel | None) -> Limit | None:
    """Some published tokenizers have a few tokens more than their own model."""
    of_model = model.vocabulary if model else None
    if not tokenizer:
        return of_model
    is_fixed = model and (model.is_pretrained or "vocab_size" in model.changes)
    if is_fixed and of_model and of_model.value < tokenizer.vocabulary:
        return of_model
    return Limit(tokenizer.vocabulary, "", f"{tokenizer.name} has {tokenizer.vocabulary:,} tokens")


def _check_ids(tokens: Tokens, data: PreparedData, limit: Limit | None) -> None:
    count = limit.value if limit else MAX_VOCABULARY
    origin = limit.origin if limit else f"without a tokenizer, ids are below {count:,}"
    for split in (split for split in tokens.splits if tokens.largest(split) >= count):
        ids = tokens.ids(split)
        position = next(
            start + int(np.argmax(beyond))
            for start in range(0, len(ids), _IDS_AT_ONCE)
            if (beyond := ids[start : start + _IDS_AT_ONCE] >= count).any()
        )
        is_file, found = data.kind == "tokens", ids[position]
        position += data.origin["starts"][split] if is_file else 0
        raise InputError(
            f"{'dataset' if is_file else 'tokenizer'}: "
            f"{data.origin['files'][split] if is_file else f'the tokenised {split} split'} has the "
            f"id {found} at position {position}, counted from 0, which is beyond the "
            f"vocabulary: {origin}."
        )


def _special_ids(
    tokenizer: Tokenizer | None, model: TextModel | None, vocabulary: int
) -> tuple[int, int | None, int | None]:
    """Those of the padding, the end and the mask."""
    keys = ("pad_token_id", "eos_token_id", "mask_token_id")
    ids = [id_in(model.config if model else {}, key) for key in keys]
    ids = [tokenizer.pad_id, tokenizer.end_id, tokenizer.mask_id] if tokenizer else ids
    pad, end, mask = (each if each is not None and each < vocabulary else None for each in ids)
    return (end or 0) if pad is None else pad, end, mask


def _check_rows(task: TextTask, tokens: Tokens, data: PreparedData) -> None:
    for split, size in data.manifest["splits"].items():
        if size and not len(tokens.rows(split, task.context)):
            raise InputError(
                f"context: a row needs {task.context + 1:,} tokens, and the {split} split has "
                f"{tokens.count(split):,}. Lower it, or give that split more text."
            )


def _describe(task: TextTask, tokens: Tokens, workspace: Workspace) -> None:
    if not _is_new(workspace, f"{tokens.folder} {task.context}"):
        return
    rows = {split: len(tokens.rows(split, task.context)) for split in tokens.splits}
    log.info(
        "Tokens%s, of %s kinds: %s.",
        f" by {task.tokenizer}" if task.tokenizer else "",
        f"{task.vocabulary:,}",
        "; ".join(f"{x} {tokens.count(x):,} in {count:,} rows" for x, count in rows.items()),
    )
    if task.loses_text and task.objective == CAUSAL_LM:
        log.warning("%s drops some of the text, so bits a byte come out too low.", task.tokenizer)
    if any(map(tokens.cut_short, rows)):
        log.warning(
            "Texts that were cut short for a context of %s: %s.",
            f"{task.context:,}",
            "; ".join(f"{x} {tokens.cut_short(x):,} of {count:,}" for x, count in rows.items()),
        )


def _is_new(workspace: Workspace, subject: str) -> bool:
    """So that the variants of a study say each thing once."""
    is_new = (workspace, subject) not in _said
    _said.add((workspace, subject))
    return is_new
