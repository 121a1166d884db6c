"""Turn documents into ids a batch at a time, so that memory does not grow with the text."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from meshrun.data.text.encoding import Encoder, Ids
from meshrun.threads import CORES, prefetched

CHUNK_BYTES = 2**15
# The library holds over 100 bytes for each token of a batch, and gives each core whole chunks.
_BATCH_CHARACTERS = 8 * CHUNK_BYTES * min(CORES, 64)
_COST_OF_A_CHUNK = 64  # in characters, so that a batch of tiny documents is bounded too
_LEAD = 64


class Chunk(NamedTuple):
    ids: Ids
    text_bytes: int
    ends_a_document: bool


class _Text(NamedTuple):
    lead: str  # the characters of its document that come just before it
    text: str
    ends_a_document: bool


def tokenised_chunks(
    tokenizer: Encoder, chunks: Iterable[tuple[str, bool]]
) -> Iterator[list[Chunk]]:
    """In batches. With two under way, the cores have work while Python handles a third."""
    return prefetched(partial(_encoded, tokenizer), _batches(chunks), ahead=1, threads=2)


def _batches(chunks: Iterable[tuple[str, bool]]) -> Iterator[list[_Text]]:
    batch, size, lead = list[_Text](), 0, ""
    for text, ends in chunks:
        batch.append(_Text(lead, text, ends))
        lead = "" if ends else (lead + text[-_LEAD:])[-_LEAD:]
        if (size := size + len(text) + _COST_OF_A_CHUNK) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(tokenizer: Encoder, batch: Sequence[_Text]) -> list[Chunk]:
    """Some tokenizers put a space before a text, which the middle of a document must not get.

    So a chunk is encoded after its lead, whose ids are then dropped.
    """
    found = tokenizer.ids_of([each.lead + each.text for each in batch])
    leads = iter(tokenizer.ids_of([each.lead for each in batch if each.lead]))
    chunks = []
    for (lead, text, ends), ids in zip(batch, found, strict=True):
        if lead:
            known = next(leads)
            is_apart = np.array_equal(ids[: len(known)], known)  # or a token spans the cut
            ids = ids[len(known) :] if is_apart else tokenizer.ids_of([text])[0]
        chunks.append(Chunk(ids, len(text) if text.isascii() else len(text.encode()), ends))
    return chunks
