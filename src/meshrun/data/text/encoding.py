"""From text to ids, and back, with a saved tokenizer.

A logged MLflow model carries a copy of this file, so it imports nothing of meshrun.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import tokenizers

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
PADDING = -1
_TEXTS_AT_ONCE = 256  # the library holds over 100 bytes for each token
_CHARACTERS_A_TOKEN = 32  # few tokens are longer
_SPARE_TOKENS = 16

Ids = NDArray[np.integer[Any]]


class Encoder:
    def __init__(self, definition: str, settings: Mapping[str, Any]) -> None:
        """The text of tokenizer.json, and the content of tokenizer_config.json."""
        self.definition, self.settings = definition, dict(settings)
        own = settings["meshrun"]
        self.name: str = own["name"]
        self.vocabulary: int = own["vocabulary"]
        self.pad_id: int = own["pad_id"]
        self.end_id: int | None = own["end_id"]
        self.mask_id: int | None = own["mask_id"]
        self.start: list[int] = own["start"]  # of each document of a language model
        self.before: list[int] = own["before"]  # these two surround a text that is classified
        self.after: list[int] = own["after"]
        self._specials_are_text = bool(settings.get("split_special_tokens"))

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        definition = Path(folder, DEFINITION).read_bytes().decode()
        return cls(definition, json.loads(Path(folder, SETTINGS).read_bytes()))

    @cached_property
    def sha256(self) -> str:
        """Of all that decides the ids, which the name does not."""
        facts = [self.vocabulary, self.pad_id, self.end_id, self.mask_id, self._specials_are_text]
        facts_text = json.dumps([*facts, self.start, self.before, self.after])
        return hashlib.sha256((facts_text + self.definition).encode()).hexdigest()

    @cached_property
    def library(self) -> "tokenizers.Tokenizer":
        import tokenizers

        library = tokenizers.Tokenizer.from_str(self.definition)
        library.encode_special_tokens = self._specials_are_text  # tokenizer.json does not keep it
        return library

    def ids_of(self, texts: Sequence[str]) -> list[Ids]:
        """With no token added. The library spreads the texts over all cores."""
        encodings = self.library.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode(self, text: str) -> list[int]:
        """As the start of a language model's document."""
        return [*self.start, *self.ids_of([_valid(text)])[0].tolist()]

    def decode(self, ids: Iterable[int]) -> str:
        kept = [int(each) for each in ids if each != PADDING]
        return str(self.library.decode(kept, skip_special_tokens=False))

    def rows(self, texts: Iterable[str], context: int) -> NDArray[np.int32]:
        """As a classifier sees them: with the special tokens, cut short, and padded."""
        room, remaining = self.room(context), iter(texts)
        blocks = [np.empty((0, context), np.int32)]
        while some := list(islice(remaining, _TEXTS_AT_ONCE)):
            blocks.append(block := np.full((len(some), context), PADDING, np.int32))
            for row, ids in zip(block, self._first_ids(some, room), strict=True):
                whole = [*self.before, *ids.tolist(), *self.after] or [self.blank_id]
                row[: len(whole)] = whole
        return np.concatenate(blocks)

    @property
    def blank_id(self) -> int:
        """Stands for a text without any token, since a model must have one to attend to."""
        return self.pad_id if self.end_id is None else self.end_id

    def room(self, context: int) -> int:
        """How many of a text's own tokens a classifier's row holds."""
        return context - len(self.before) - len(self.after)

    def _first_ids(self, texts: Sequence[str], count: int) -> list[Ids]:
        """Of a long text only the start is encoded, if that has tokens to spare."""
        size = _CHARACTERS_A_TOKEN * (enough := count + _SPARE_TOKENS)
        starts = [x if len(x) <= size else x[:size].rsplit(" ", 1)[0] for x in texts]
        found = self.ids_of([_valid(start) for start in starts])
        for at, text in enumerate(texts):
            if len(text) > size and len(found[at]) < enough:
                found[at] = self.ids_of([_valid(text)])[0]
        return [ids[:count] for ids in found]


def _valid(text: str) -> str:
    """A command line or JSON may hold a lone surrogate, which the library refuses."""
    return text if text.isascii() else text.encode(errors="replace").decode()
