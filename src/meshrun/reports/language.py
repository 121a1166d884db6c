"""A language model's reports: training rows, what it writes, and the test rows it fits worst."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.data.text.tokenizer import Tokenizer
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import PADDING
from meshrun.formats.tokens import Tokens
from meshrun.formats.zipped import read_npz
from meshrun.reports.excerpts import LONGEST, shortened, write_excerpts

_SAMPLES, _MOST_ROWS = 8, 24


class _Decoder:
    """A run's ids as text; without a tokenizer, as numbers."""

    def __init__(self, folder: RunFolder) -> None:
        task = folder.read_record().text
        assert task
        self.task, self._tokenizer = task, task.tokenizer and Tokenizer.load(folder.tokenizer)

    def whole(self, ids: NDArray[Any]) -> str:
        ids = ids[ids != PADDING]
        return self._tokenizer.decode(ids) if self._tokenizer else " ".join(map(str, ids))

    def excerpt(self, row: NDArray[Any]) -> str:
        return shortened(self.whole(row[: 4 * LONGEST]))  # a character has up to four bytes


def report_rows(folder: RunFolder, tokens: Tokens) -> Sequence[str]:
    decoder = _Decoder(folder)
    rows = tokens.rows("train", decoder.task.context)
    chosen = np.unique(np.linspace(0, len(rows) - 1, _SAMPLES).astype(int))
    samples = [
        {"index": int(index), "text": decoder.excerpt(row)}
        for index, row in zip(chosen, rows[chosen], strict=True)
    ]
    title = f"{len(samples)} of {len(rows):,} training rows, as the model is given them"
    blocks = ((f"row {each['index']:,}", str(each["text"])) for each in samples)
    return write_excerpts(folder.path, "samples", {"samples": samples}, title, blocks)


def report_test(folder: RunFolder, tokens: Tokens) -> list[str]:
    decoder, predictions = _Decoder(folder), read_npz(folder.predictions)
    files = [*_report_losses(folder, tokens, decoder, predictions)]
    if "prompts" in predictions:
        pairs = zip(predictions["prompts"], predictions["continuations"], strict=True)
        generated = [_generated(decoder, *pair) for pair in pairs]
        blocks = [
            (f"{part} {number}", each[part])
            for number, each in enumerate(generated, 1)
            for part in ("prompt", "continuation")
        ]
        title = "How the model continues the starts of test rows"
        files += write_excerpts(folder.path, "generated", {"generated": generated}, title, blocks)
    return files


def _generated(decoder: _Decoder, prompt: NDArray[Any], rest: NDArray[Any]) -> dict[str, Any]:
    ends = np.flatnonzero(rest == decoder.task.end_id)
    rest = rest[: ends[0]] if len(ends) else rest
    # Decoded alone, a continuation may lose its first space, or begin inside a character.
    whole = decoder.whole(np.concatenate([prompt, rest]))
    given = os.path.commonprefix([decoder.whole(prompt), whole])  # noqa: RUF071 - no paths
    return {
        "prompt": shortened(given),
        "continuation": shortened(whole[len(given) :], 2 * LONGEST),
        "ended": bool(len(ends)),
    }


def _report_losses(
    folder: RunFolder, tokens: Tokens, decoder: _Decoder, predictions: Mapping[str, NDArray[Any]]
) -> Sequence[str]:
    targets = predictions["targets"]
    scored = np.flatnonzero(targets)  # no token of a short row may have been masked
    losses = predictions["loss"] / np.maximum(targets, 1)
    worst = scored[np.argsort(-losses[scored], kind="stable")][:_MOST_ROWS]
    rows: list[dict[str, Any]] = [
        {
            "index": int(index),
            "loss": float(losses[index]),
            "targets": int(targets[index]),
            "text": decoder.excerpt(row),
        }
        for index, row in zip(worst, tokens.rows("test", decoder.task.context)[worst], strict=True)
    ]
    title = f"The {len(rows)} of {len(targets):,} test rows with the highest loss a token"
    caption = "row {index:,}: loss {loss:.3f}, target tokens {targets:,}"
    blocks = ((caption.format_map(row), row["text"]) for row in rows)
    return write_excerpts(folder.path, "highest_losses", {"rows": rows}, title, blocks)
