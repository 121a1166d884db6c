"""Score a model of text, with the tokenizer and the context that it was trained with."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshrun.config.workspace import Workspace
from meshrun.data.dataset import Dataset
from meshrun.data.images.examples import split_named
from meshrun.data.text.token_cache import tokens_of
from meshrun.errors import InputError, unknown
from meshrun.formats.tokens import TokenRows
from meshrun.objectives.language import token_scores
from meshrun.progress import log
from meshrun.runs.runner import Runner
from meshrun.runs.saved_model import SavedModel
from meshrun.workflows.evaluation.labels import label_scores
from meshrun.workflows.evaluation.text_splits import Chosen, chosen_text
from meshrun.workflows.text_files import warn_of_cut_short


def text_scores(
    trained: SavedModel, runner: Runner, dataset: Dataset, split: str | None
) -> dict[str, Any]:
    chosen = chosen_text(dataset, split_named(split or "") or split, trained)
    log.info("Scoring %s (split: %s).", dataset.name, chosen.split)
    scores = (_of_classifier if trained.classes else _of_language_model)(
        trained, runner, dataset, chosen
    )
    return {"split": chosen.split, **scores, "skipped": chosen.skipped}


def _of_classifier(
    trained: SavedModel, runner: Runner, dataset: Dataset, chosen: Chosen
) -> dict[str, Any]:
    data, number = chosen.data, {name: at for at, name in enumerate(trained.classes)}
    with dataset.blame():
        if not data.classes:
            raise InputError(
                "it has no labels, which a classifier's score needs. Name their column with "
                "label_column, in params.yaml."
            )
        for name in (data.classes[at] for at in np.unique(chosen.labels)):
            if name not in number:
                raise InputError(f"it has, for this model, an {unknown('class', name, number)}")
    labels = np.array([number.get(name, -1) for name in data.classes])[chosen.labels]

    def texts() -> Iterator[str]:
        return (text for split in data.manifest["splits"] for text in data.texts(split))

    cut_short = trained.cut_short(texts())
    warn_of_cut_short(cut_short, len(labels), trained)
    rows = runner.probabilities_of_texts(texts())
    is_wrong = rows.argmax(axis=1) != labels
    wrong = {at: text for at, text in enumerate(texts()) if is_wrong[at]}
    scores = label_scores(rows, labels, trained.classes, lambda at: {"text": wrong[at]})
    return scores | {"cut_short": cut_short}


def _of_language_model(
    trained: SavedModel, runner: Runner, dataset: Dataset, chosen: Chosen
) -> dict[str, Any]:
    data, task, scratch = chosen.data, trained.task, trained.scratch
    tokenizer = None if data.kind == "tokens" else trained.encoder
    packing = task.packing or data.is_one_text
    tokens = tokens_of(Workspace(scratch), data, tokenizer, task.objective, task.context, packing)
    rows = _joined([tokens.rows(split, task.context) for split in tokens.splits], scratch / "ids")
    if not len(rows):  # it is shorter than one row
        rows = TokenRows(
            rows.ids, rows.width, np.zeros(1, np.int64), np.array([len(rows.ids)], np.int32)
        )
    cut_short = sum(map(tokens.cut_short, tokens.splits))
    warn_of_cut_short(cut_short, len(rows), trained)
    size = sum(tokens.text_bytes(split) or 0 for split in tokens.splits)
    with dataset.blame():
        scores = token_scores(runner.row_scores(rows), len(rows.ids) / size if size else None)
        if not scores["tokens"]:
            raise InputError("it is too short to have a token to predict.")
    return scores | {"bits_per_byte": scores.get("bits_per_byte"), "cut_short": cut_short}


def _joined(parts: Sequence[TokenRows], file: Path) -> TokenRows:
    """A text that was cut by position becomes one stream again."""
    if len(parts) == 1:
        return parts[0]
    with file.open("wb") as stream:
        for part in parts:
            part.ids.tofile(stream)
    ids, width = np.memmap(file, parts[0].ids.dtype, "r"), parts[0].width
    if not (of_parts := [part.lengths for part in parts if part.lengths is not None]):
        return TokenRows(ids, width)
    lengths = np.concatenate(of_parts)
    return TokenRows(ids, width, np.cumsum(lengths, dtype=np.int64) - lengths, lengths)
