"""Continue a text, given a function that scores the next token.

A logged MLflow model carries a copy of this file, so it imports nothing of meshrun.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOKENS, TEMPERATURE, SEED = 200, 0.8, 0
MOST_TOKENS = 1_000_000
_PADDING, _INCOMPLETE = -1, "\N{REPLACEMENT CHARACTER}"


def check(tokens: int, temperature: float, top_k: int | None) -> None:
    if not 1 <= tokens <= MOST_TOKENS:
        raise ValueError(f"tokens should be from 1 to {MOST_TOKENS:,}; got {tokens}")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature should be a finite number, 0 or more; got {temperature}")
    if top_k is not None and top_k < 1:
        raise ValueError(f"top_k should be 1 or more; got {top_k}")


def prompt_of(ids: Sequence[int], end_id: int | None) -> list[int]:
    """An empty one is the end token, which in training comes before each document."""
    if ids:
        return list(ids)
    if end_id is None:
        raise ValueError("the prompt has no token, and the model has no end token to start from")
    return [end_id]


def length_for(prompts: Sequence[Sequence[int]], count: int, lengths: Sequence[int]) -> int:
    """The shortest of a model's `lengths` that holds all that it will be given, or the longest."""
    needed = max(map(len, prompts)) + count - 1
    return min((length for length in lengths if length >= needed), default=max(lengths))


def windows(texts: Sequence[Sequence[int]], length: int) -> NDArray[np.int32]:
    """Each text's latest tokens, and then padding."""
    rows = np.full((len(texts), length), _PADDING, np.int32)
    for row, text in zip(rows, texts, strict=True):
        row[: len(text)] = text[-length:]
    return rows


def last_places(rows: NDArray[np.int32]) -> NDArray[np.intp]:
    return np.asarray((rows != _PADDING).sum(axis=1) - 1)


def continued(
    next_logits: Callable[[NDArray[np.int32]], NDArray[Any]],
    prompts: Sequence[Sequence[int]],
    length: int,
    count: int,
    temperature: float,
    seed: int,
    top_k: int | None,
) -> Iterator[list[int]]:
    """`count` times, the next token of each prompt. `next_logits` is given their `windows`."""
    texts = [list(prompt) for prompt in prompts]
    # NumPy promises the same bits in every release, which it does not for its distributions.
    bits = np.random.PCG64(seed % 2**64)
    for _ in range(count):
        logits = next_logits(windows(texts, length))
        uniform = ((bits.random_raw(logits.shape) >> np.uint64(12)) + 0.5) / 2.0**52
        tokens = _sampled(logits, uniform, temperature, top_k)
        for text, token in zip(texts, tokens, strict=True):
            text.append(token)
        yield tokens


def _sampled(
    logits: NDArray[Any], uniform: NDArray[Any], temperature: float, top_k: int | None
) -> list[int]:
    """The largest logit under Gumbel's noise is a draw from the softmax."""
    scores = logits - temperature * np.log(-np.log(uniform))
    if top_k and top_k < logits.shape[1]:
        scores[logits < np.partition(logits, -top_k)[:, -top_k, None]] = -np.inf
    return [int(token) for token in scores.argmax(axis=1)]


def until_end(steps: Iterable[list[int]], end_id: int | None) -> Iterator[int]:
    """The tokens of a single prompt, without the end token."""
    for (token,) in steps:
        if token == end_id:
            return
        yield token


class Continuation:
    """The text of tokens as they come. How a token is spelled may depend on the one before."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode, self._before, self._held = decode, list(prompt), list[int]()

    def add(self, tokens: Iterable[int]) -> str:
        """The new text. The first bytes of a character are held until the rest has come."""
        pieces = []
        for token in tokens:
            self._held.append(token)
            if (piece := self.rest()) and not piece.endswith(_INCOMPLETE):
                pieces.append(piece)
                self._before, self._held = self._held, []
        return "".join(pieces)

    def rest(self) -> str:
        """Of the tokens that are held."""
        return self._decode(self._before + self._held)[len(self._decode(self._before)) :]
