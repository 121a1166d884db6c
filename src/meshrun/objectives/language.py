"""Language models: predict each next token, or the tokens that were masked.

A batch has `tokens`, which the model is given, and `targets`, which is PADDING wherever nothing is
to be predicted. The loss is in nats a target token.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from meshrun import randomness
from meshrun.formats.text_task import CAUSAL_LM, MASK_RATE, PADDING, TextTask
from meshrun.models import logits
from meshrun.models.interface import Tensor
from meshrun.objectives.interface import FIRST_OUTPUTS, Arrays, Objective, Sum

Rows = Any  # of ids. They have a length, and are read by a slice or by an array of indices
_MOST_LOSS = 700  # its exponential is still a float64


class LanguageModelling(Objective):
    inputs: Sequence[str] = ("tokens",)
    metrics: Sequence[str] = ("loss", "accuracy")

    def __init__(self, smoothing: float = 0, tokens_a_byte: float | None = None) -> None:
        """`tokens_a_byte` is that of the test split, where its text is known."""
        self._smoothing, self._tokens_a_byte = smoothing, tokens_a_byte

    def sums(self, output: Tensor, batch: Mapping[str, Tensor], training: bool) -> Sequence[Sum]:
        scores = partial(_scores, smoothing=self._smoothing * training)  # never a perplexity
        loss, right, weight = _columns(logits.summed(output, scores, batch["targets"]))
        return Sum(loss, weight), Sum(right, weight)

    def summary(self, output: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """The first logits, averaged over a row's text. Then its loss, hits and targets."""
        from keras import ops

        def sums(values: Tensor, tokens: Tensor, targets: Tensor) -> Tensor:
            is_text = ops.cast(tokens >= 0, "float32")[..., None]
            first = ops.sum(values[..., :FIRST_OUTPUTS] * is_text, axis=1)
            first = ops.pad(first, [[0, 0], [0, FIRST_OUTPUTS - first.shape[1]]])
            return ops.concatenate([first, _scores(values, targets), ops.sum(is_text, axis=1)], 1)

        row = logits.summed(output, sums, batch["tokens"], batch["targets"])
        first = row[:, :FIRST_OUTPUTS] / ops.maximum(row[:, -1:], 1.0)
        return ops.concatenate([first, row[:, FIRST_OUTPUTS:-1]], 1)

    def validated(
        self, output: Tensor, batch: Mapping[str, Tensor]
    ) -> tuple[Sequence[Sum], Tensor]:
        summary = self.summary(output, batch)
        loss, right, weight = _columns(summary[:, FIRST_OUTPUTS:])
        return (Sum(loss, weight), Sum(right, weight)), summary

    def predictions(self, output: NDArray[Any], batch: Arrays) -> Arrays:
        loss, right, targets = output[:, FIRST_OUTPUTS:].T
        return {"loss": loss, "right": right.astype(np.int32), "targets": targets.astype(np.int32)}

    def distance(self, trained: NDArray[Any], saved: NDArray[Any]) -> float:
        return float(np.abs(trained - saved).max() / max(1, np.abs(trained).max()))

    def test_scores(self, predictions: Arrays) -> dict[str, Any]:
        scores = token_scores(predictions, self._tokens_a_byte)
        return {f"test_{name}": value for name, value in scores.items()}


def _scores(values: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
    """From logits, each row's loss, hits and targets."""
    from keras import ops

    logs, counted = ops.log_softmax(values), ops.cast(targets >= 0, "float32")
    # Not a gather, which crashes the partitioner under PyTorch/XLA.
    is_target = ops.equal(targets[..., None], ops.arange(values.shape[-1], dtype="int32"))
    losses = -ops.sum(ops.where(is_target, logs, 0.0), axis=-1)
    if smoothing:
        losses = losses * (1 - smoothing) - ops.mean(logs, axis=-1) * counted * smoothing
    right = ops.cast(ops.equal(ops.argmax(values, axis=-1), targets), "float32")
    return ops.stack([ops.sum(each, axis=1) for each in (losses, right, counted)], axis=1)


def _columns(rows: Tensor) -> list[Tensor]:
    """As `_scores` gave them. Only the loss has a gradient."""
    from keras import ops

    return [rows[:, 0], ops.stop_gradient(rows[:, 1]), ops.stop_gradient(rows[:, 2])]


def token_scores(rows: Arrays, tokens_a_byte: float | None) -> dict[str, Any]:
    """From each row's sums. Bits a byte are comparable between tokenizers."""
    targets = int(rows["targets"].sum())
    loss, right = (
        float(rows[x].sum(dtype=np.float64)) / max(1, targets) for x in ("loss", "right")
    )
    scores = {"loss": loss, "perplexity": math.exp(min(loss, _MOST_LOSS))}
    if tokens_a_byte:
        scores["bits_per_byte"] = loss * tokens_a_byte / math.log(2)
    return scores | {"accuracy": right, "tokens": targets}


class Targets:
    """Makes a batch's fields from rows of `context` + 1 ids."""

    def __init__(self, task: TextTask, mask_rate: float | None = None) -> None:
        self._task, self._rate = task, mask_rate or MASK_RATE

    def __call__(self, rows: NDArray[Any], keys: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """`keys` has an int32 for each row, from which its masks are drawn."""
        if self._task.objective == CAUSAL_LM:
            return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}
        return self._masked(rows[:, :-1], keys)

    def _masked(self, tokens: NDArray[Any], keys: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """As in BERT: of the chosen tokens, 80% become the mask, 10% any token, and 10% stay."""
        task, columns = self._task, np.arange(tokens.shape[1], dtype=np.uint64)
        places = keys.astype(np.uint32).astype(np.uint64)[:, None] << np.uint64(32) | columns
        share, other = (randomness.uniform(randomness.key("mask", n), places) for n in range(2))
        share = share / self._rate  # among the chosen, it is uniform again
        chosen = (share < 1) & (tokens != PADDING) & (tokens != task.end_id)
        instead = np.where(share < 0.8, cast(int, task.mask_id), other * task.vocabulary)
        return {
            "tokens": np.where(chosen & (share < 0.9), instead.astype(np.int32), tokens),
            "targets": np.where(chosen, tokens, PADDING).astype(np.int32),
        }

    def held_out(self, rows: Rows) -> Arrays:
        """Fields that are read on demand. Their masks are the same in every run, whatever its
        seed, so that two runs' scores can be compared."""

        def field(name: str) -> Any:
            def read(numbers: NDArray[Any]) -> NDArray[Any]:
                keys = randomness.bits(randomness.key("held out"), numbers).astype(np.int32)
                return self(rows[numbers], keys)[name]

            return _Field(len(rows), read)

        return {name: field(name) for name in ("tokens", "targets")}


class _Field:
    def __init__(self, count: int, read: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        self._count, self._read = count, read

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, part: slice) -> NDArray[Any]:
        return self._read(np.arange(*part.indices(self._count)))
