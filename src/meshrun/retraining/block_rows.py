"""Blocks of text as one language model reads them, and a charge for what it need not predict.

Losses under two tokenizers compare only if each pays for the whole text. So what a tokenizer drops,
changes or turns into its unknown token costs what it takes to store without a model.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.data.text.tokenising import tokenised_chunks
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.formats.text_task import CAUSAL_LM, TextTask
from meshrun.formats.tokens import TokenRows
from meshrun.retraining.held_out import Block

_NATS_A_BYTE, _BYTES_AN_ID = math.log(256), 4


class Encoded(NamedTuple):
    ids: NDArray[Any]  # the first is given, and the others are predicted
    lost: int  # the bytes, or ids, that `ids` do not stand for
    charge: float  # in nats


def encoded(blocks: Sequence[Block], task: TextTask, tokenizer: Tokenizer | None) -> list[Encoded]:
    """Blocks of ids need no `tokenizer`."""
    found, unknown = [], _unknown_ids(tokenizer) if tokenizer else []
    for block, (lead, own) in zip(blocks, _leads_and_ids(blocks, task, tokenizer), strict=True):
        lead, ids = lead[lead < task.vocabulary], own[own < task.vocabulary]
        row = np.concatenate([lead, ids]).astype(np.int32)
        if tokenizer:
            known = row[~np.isin(row, unknown)] if block.before else ids[~np.isin(ids, unknown)]
            charged = lost = _lost_bytes(block.content, tokenizer.decode(known.tolist()))
        else:
            charged = _BYTES_AN_ID * (lost := len(own) - len(ids))
        first = math.log(task.vocabulary) * bool(len(ids) and not len(lead))
        found.append(Encoded(row, lost, charged * _NATS_A_BYTE + first))
    return found


def _leads_and_ids(
    blocks: Sequence[Block], task: TextTask, tokenizer: Tokenizer | None
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """A block follows the token that it would follow in training, if there is one."""
    if not tokenizer:
        yield from ((block.before, block.content) for block in blocks)
        return
    end = [task.end_id] if task.packing and task.end_id is not None else []
    start = np.array(tokenizer.start[-1:] or end, np.int32)
    texts = (pair for block in blocks for pair in [(block.before, False), (block.content, True)])
    chunks = chain.from_iterable(tokenised_chunks(tokenizer, texts))
    for before, own in zip(chunks, chunks, strict=True):
        yield (
            before.ids[-1:].astype(np.int32) if len(before.ids) else start,
            own.ids.astype(np.int32),
        )


def _unknown_ids(tokenizer: Tokenizer) -> list[int]:
    model = json.loads(tokenizer.definition)["model"]
    names = filter(None, (model.get("unk_token"), tokenizer.settings.get("unk_token")))
    ids = [model.get("unk_id"), *map(tokenizer.library.token_to_id, names)]
    # GPT-2 names its end token as the unknown one too, and never needs it as that.
    return [each for each in ids if each is not None and each != tokenizer.end_id]


def _lost_bytes(text: str, decoded: str) -> int:
    """Characters are counted, not aligned, since some decoders add spaces."""
    if decoded.endswith(text):
        return 0
    missing = Counter(text) - Counter(decoded)
    return sum(len(character.encode()) * count for character, count in missing.items())


def rows_of(
    blocks: Sequence[Encoded], task: TextTask, longest: int
) -> tuple[TokenRows, NDArray[np.intp]]:
    """Rows that give the model up to `longest` tokens, and the block that each belongs to."""
    overlap = int(task.objective == CAUSAL_LM)  # the last token of such a row is only a target
    spans, at = [], 0
    for number, block in enumerate(blocks):
        count = len(block.ids)
        starts = range(0, count - overlap, longest)
        spans += [(number, at + start, min(longest + overlap, count - start)) for start in starts]
        at += count
    owners, firsts, lengths = np.array(spans, np.int64).reshape(-1, 3).T
    ids = np.concatenate([block.ids for block in blocks])
    return TokenRows(ids, task.context + 1, firsts, lengths.astype(np.int32)), owners
