"""The validation text that no model has trained on, in blocks, and the pieces that they form.

A block is short, so that little is left out with a passage that was trained on. A piece is the
unit of the tests: a document, or a stretch of a long one, since neighbouring blocks are alike.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.formats.prepared import PreparedData
from meshrun.formats.texts import digests_of
from meshrun.retraining import passages
from meshrun.retraining.passages import Hashes, among
from meshrun.retraining.text_index import TextIndex, size_of

_SHORTEST = 512
_PASSAGES_A_BLOCK = 16  # on average, so that a block which was trained on is all but sure to show
_SIZE_A_PLACE = 8  # of the context, so that a block fills a few rows
_PIECES = 48  # into which one long text is cut, if it has that many blocks
_MOST_SIZE, _MOST_DOCUMENTS = 8_000_000, 20_000  # beyond these, a sample is scored
_BOILERPLATE = 3  # a passage in this many blocks, such as a licence, marks no text as seen


class Block(NamedTuple):
    content: Any  # a text, or an array of ids
    before: Any  # the end of what precedes it in its document. Empty at the start of one
    size: int  # in bytes, or in ids
    document: int
    offset: int

    @property
    def symbols(self) -> bytes | NDArray[Any]:
        return self.content.encode() if isinstance(self.content, str) else self.content


class HeldOut(NamedTuple):
    blocks: list[Block]
    pieces: NDArray[np.intp]  # for each block, the number of its piece
    left_out: int  # the size of what was trained on, or repeated
    is_sample: bool


def held_out(data: PreparedData, indexes: Sequence[TextIndex], context: int) -> HeldOut:
    """`context` is the longest of the models that `indexes` belong to."""
    total, spacing = size_of(data, "validation"), max(each.spacing for each in indexes)
    size = min(_SIZE_A_PLACE * context, total // _PIECES)
    size = max(size, _SHORTEST, _PASSAGES_A_BLOCK * spacing)
    documents = 1 if data.is_one_text else len(data.texts("validation"))
    share = min(1, _MOST_SIZE / max(1, total), _MOST_DOCUMENTS / documents)
    sampled, unique = 0, dict[int, Block]()
    for block in _blocks(data, size):
        # Not a document's own hash, which is high for all of validation, since it chose the split.
        if (digest := int(digests_of([b"block" + bytes(block.symbols)])[0])) < share * 2**64:
            sampled += block.size
            unique.setdefault(digest, block)
    blocks = [block for block in unique.values() if block.size]
    seen = _has_seen_passages(blocks, indexes, spacing)
    if not data.is_one_text:
        digests = data.texts("validation").digests()[[block.document for block in blocks]]
        for index in indexes:
            seen |= among(digests, index.trained_documents)
    blocks = [block for block, is_seen in zip(blocks, seen, strict=True) if not is_seen]
    kept = sum(block.size for block in blocks)
    longest = max(1, round(kept / share) // _PIECES)
    places = [(block.document, block.offset // longest) for block in blocks]
    numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
    pieces = np.array([numbers[place] for place in places], np.intp)
    return HeldOut(blocks, pieces, sampled - kept, share < 1)


def _blocks(data: PreparedData, size: int) -> Iterator[Block]:
    if data.kind == "tokens":
        ids = np.asarray(data.ids("validation"))
        for at in range(0, len(ids), size):
            yield Block(content := ids[at : at + size], ids[:at][-1:], len(content), 0, at)
        return
    before, document, offset = "", 0, 0
    for text, ends in data.texts("validation").chunks(size):
        yield (block := Block(text, before, len(text.encode()), document, offset))
        before, offset = ("", 0) if ends else (text[-passages.LENGTH :], offset + block.size)
        document += ends


def _has_seen_passages(
    blocks: Sequence[Block], indexes: Sequence[TextIndex], spacing: int
) -> NDArray[np.bool_]:
    """One is enough. Boilerplate that every model has seen counts only if there is nothing else."""
    each = [passages.distinct(passages.of_content(block.symbols, spacing)) for block in blocks]
    hashes: Hashes = np.concatenate([np.empty(0, np.uint64), *each])
    owners = np.repeat(np.arange(len(blocks)), list(map(len, each)))
    known = np.array([among(hashes, index.trained_passages) for index in indexes])
    _, kinds, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    is_seen, is_boilerplate = known.any(axis=0), known.all(axis=0) & (counts[kinds] >= _BOILERPLATE)

    def has(chosen: Any) -> NDArray[np.bool_]:
        return np.bincount(owners[chosen], minlength=len(blocks)) > 0

    return has(is_seen & ~is_boilerplate) | (has(is_seen) & ~has(~is_seen))
