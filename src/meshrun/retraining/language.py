"""Run a language model and its champion on the same pieces of validation text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.formats.prepared import PreparedData
from meshrun.formats.text_task import MASKED_LM, TextTask
from meshrun.planning.job import Job
from meshrun.retraining.block_rows import Encoded, encoded, rows_of
from meshrun.retraining.champion import runner_of
from meshrun.retraining.held_out import HeldOut, held_out
from meshrun.retraining.language_gate import Losses
from meshrun.retraining.text_index import TextIndex
from meshrun.runs.saved_model import SavedModel
from meshrun.statistics.losses import FEWEST_PIECES

_MOST_COUNTED, _COUNTED_AT_ONCE = 2**26, 2**20  # training tokens, for their frequencies


class Trained(NamedTuple):
    model: SavedModel
    seen: TextIndex

    @property
    def task(self) -> TextTask:
        assert self.model.text
        return self.model.text


def compare_losses(job: Job, data: PreparedData, models: Sequence[Trained]) -> Losses:
    """`models` are the challenger, and the champion if there is one."""
    contexts, ours = [each.task.context for each in models], models[0]
    text = held_out(data, [each.seen for each in models], max(contexts))
    sizes = _by_piece(text, [block.size for block in text.blocks])
    is_masked = ours.task.objective == MASKED_LM
    unit = "masked token" if is_masked else ours.seen.unit
    facts = Losses(unit, sizes, int(sizes.sum()), text.left_out, text.is_sample)
    if len(sizes) < FEWEST_PIECES:
        return facts

    # Masks depend on a token's row and column, so masked models get the very same rows.
    readings = [_read(text, data, ours if is_masked else each) for each in models]
    losses, targets = list[NDArray[Any]](), list[NDArray[Any]]()
    for each, blocks in zip(models, readings, strict=True):
        rows, owners = rows_of(blocks, each.task, min(contexts) if is_masked else each.task.context)
        found = runner_of(job, each.model).row_scores(rows) if len(rows) else {}
        loss, count = (
            np.bincount(owners, found.get(key), len(blocks)) for key in ("loss", "targets")
        )
        losses.append(loss)
        targets.append(count)
    losses.append(_mean_surprise(job, readings[0]) * targets[0])
    if is_masked:
        facts = facts._replace(sizes=_by_piece(text, targets[0]))
    else:
        for at, blocks in enumerate([*readings, readings[0]]):
            losses[at] = losses[at] + [block.charge for block in blocks]
        facts = facts._replace(lost=[sum(block.lost for block in blocks) for blocks in readings])
    challenger, *champion, guessing = (_by_piece(text, each) for each in losses)
    return facts._replace(
        challenger=challenger, champion=next(iter(champion), None), guessing=guessing
    )


def _read(text: HeldOut, data: PreparedData, trained: Trained) -> list[Encoded]:
    tokenizer = None if data.kind == "tokens" else trained.model.encoder
    return encoded(text.blocks, trained.task, tokenizer)


def _by_piece(text: HeldOut, values: Any) -> NDArray[np.float64]:
    return np.bincount(text.pieces, values).astype(np.float64)


def _mean_surprise(job: Job, blocks: Sequence[Encoded]) -> NDArray[np.float64]:
    """Each block's nats a token, for a model that knows only how common each is in training."""
    text = job.text
    assert text
    ids, counts = text.tokens.ids("train"), np.ones(text.task.vocabulary)
    stride = max(_COUNTED_AT_ONCE, len(ids) * _COUNTED_AT_ONCE // _MOST_COUNTED)
    for start in range(0, len(ids), stride):
        counts += np.bincount(ids[start : start + _COUNTED_AT_ONCE], minlength=len(counts))
    surprise = np.log(counts.sum() / counts)
    return np.array([surprise[x.ids[1:]].sum() / max(1, len(x.ids) - 1) for x in blocks])
