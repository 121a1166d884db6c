"""What a model of text is built for. Planning settles it, and a run's record keeps it."""

from meshrun.formats.document import Document

# In a row of ids, what follows the text. No tokenizer has this id, so a row needs no mask beside
# it. A model replaces it by `pad_id`, and hides those places from attention.
PADDING = -1
CLASSIFICATION, CAUSAL_LM, MASKED_LM = "classification", "causal_lm", "masked_lm"
MASK_RATE = 0.15
_SHORTEST, _MOST_LENGTHS = 16, 4  # each length is traced and compiled by itself


class TextTask(Document):
    objective: str
    context: int
    packing: bool  # rows are cut from one stream; otherwise each is one text, and padded
    vocabulary: int  # every id is below this. A published model may have more embeddings
    pad_id: int
    end_id: int | None
    mask_id: int | None
    tokenizer: str | None  # its name. None for `source: tokens` without one
    tokenizer_sha256: str | None
    is_models_own: bool  # the tokenizer is that of the published model, or there is none
    loses_text: bool | None = None  # its ids do not give all of the text back

    @property
    def is_language_model(self) -> bool:
        return self.objective != CLASSIFICATION

    @property
    def lengths(self) -> list[int]:
        """Those to which a batch of padded rows may be cut, from the shortest to `context`."""
        halves = (self.context >> times for times in range(1, 1 if self.packing else _MOST_LENGTHS))
        return sorted({self.context, *(length for length in halves if length >= _SHORTEST)})
