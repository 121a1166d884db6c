"""What a training step keeps of one example, from a model's graph. Planning scales it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from meshrun.formats.document import Document


@dataclass
class BlockSizes:
    """In values, for one example."""

    saved: dict[Hashable, float] = field(default_factory=dict)  # for the backward pass, by tensor
    weights: dict[Hashable, int] = field(default_factory=dict)
    scores: int = 0  # of attention without dropout, which a fused kernel never holds
    results: int = 0  # what it hands on
    largest: int = 0  # of its tensors
    operations: int = 0


class Footprint(Document):
    """In bytes of float32, for one example. A language model's logits are counted apart."""

    saved: int
    attention: int  # its scores
    between_blocks: int
    saved_in_a_block: int  # this and the next three are the most of any
    attention_in_a_block: int
    weights_of_a_block: int
    largest: int
    operations: int
    logits: int
    weights_of_head: int  # 0 if the logits cannot be computed in parts

    @classmethod
    def of(cls, blocks: Iterable[BlockSizes], logits: int, head: int) -> "Footprint":
        """`logits` and `head` count values: one example's logits, and the head's weights."""
        blocks = list(blocks)
        saved = {name: count for block in blocks for name, count in block.saved.items()}
        return cls(
            saved=int(4 * sum(saved.values())),
            attention=4 * sum(block.scores for block in blocks),
            between_blocks=4 * sum(block.results for block in blocks),
            saved_in_a_block=int(4 * max(sum(block.saved.values()) for block in blocks)),
            attention_in_a_block=4 * max(block.scores for block in blocks),
            weights_of_a_block=4 * max(sum(block.weights.values()) for block in blocks),
            largest=4 * max(block.largest for block in blocks),
            operations=sum(block.operations for block in blocks),
            logits=4 * logits,
            weights_of_head=4 * head,
        )
