"""Continue texts with a causal language model, a token at a time.

The model always gets rows of one length, with the latest tokens and then padding. So one compiled
function serves every token, and each takes the same time.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Array, Batch, Engine, State
from meshrun.formats.text_task import PADDING, TextTask
from meshrun.models import sampling
from meshrun.models.interface import Model
from meshrun.models.logits import at_one_place
from meshrun.sharding.plan import Layout, Plan
from meshrun.training.scoring import Rows

_SAMPLES, _PROMPT, _TEMPERATURE = 4, 24, 0.8
_MOST_FLOPS, _TOKENS = 10**12, (4, 200)  # so a large model's samples are shorter


class Generator:
    def __init__(
        self, engine: Engine, layout: Layout, model: Model, state: State, task: TextTask
    ) -> None:
        self._engine, self._spec, self._state, self._task = engine, layout.batch_spec, state, task
        self._ways = layout.ways(layout.batch_axes)
        self._lengths = model.lengths or [task.context]

        def next_logits(trainable: list[Array], others: list[Array], batch: Batch) -> Array:
            logits = model.apply((trainable, others), [batch["tokens"]], None, training=False).value
            return at_one_place(logits, batch["last"])

        self._next_logits = next_logits

    def continued(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        temperature: float = 1,
        seed: int = 0,
        top_k: int | None = None,
    ) -> Iterator[list[int]]:
        """`count` times, the next token of each prompt. A `temperature` of 0 is greedy."""
        engine, state, task = self._engine, self._state, self._task
        length = sampling.length_for(prompts, count, self._lengths)
        example = self._batch(sampling.windows(prompts, length))
        forward = engine.compile_forward(self._next_logits, state, example)

        def next_logits(rows: NDArray[np.int32]) -> NDArray[Any]:
            logits = forward(state.trainable, state.non_trainable, self._batch(rows))
            # A published model may have spare outputs, which stand for no text.
            return engine.fetch(logits)[: len(rows), : task.vocabulary]

        return sampling.continued(next_logits, prompts, length, count, temperature, seed, top_k)

    def _batch(self, rows: NDArray[np.int32]) -> Batch:
        tokens = np.pad(rows, [(0, -len(rows) % self._ways), (0, 0)])
        last = np.arange(tokens.shape[1]) == sampling.last_places(tokens)[:, None]
        fields: dict[str, NDArray[Any]] = {"tokens": tokens, "last": last.astype(np.float32)}
        return {name: self._engine.feed(x, self._spec) for name, x in fields.items()}


def samples(
    engine: Engine, plan: Plan, model: Model, state: State, task: TextTask, rows: Rows
) -> dict[str, NDArray[Any]]:
    """For the report: how the model continues the starts of a few rows. Both are padded ids."""
    numbers = np.unique(np.linspace(0, len(rows) - 1, _SAMPLES).astype(int))
    whole = np.concatenate([rows[at : at + 1] for at in numbers])
    # Only half of a short text is given, or nothing would be left to continue.
    prompts, given = whole[:, :_PROMPT], np.maximum(1, (whole != PADDING).sum(axis=1) // 2)
    prompts = np.where(np.arange(prompts.shape[1]) < given[:, None], prompts, PADDING)
    weights = sum(math.prod(variable.shape) for variable in plan.variables)
    count = int(np.clip(_MOST_FLOPS // (2 * weights * task.context * len(prompts)), *_TOKENS))
    texts = [row[row != PADDING].tolist() for row in prompts]
    steps = Generator(engine, plan, model, state, task).continued(texts, count, _TEMPERATURE)
    return {"prompts": prompts, "continuations": np.array(list(steps), np.int32).T}
