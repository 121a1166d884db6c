"""A tokenizer with its special tokens, as a run keeps it; and the two that are built in."""

import json
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from meshrun.data.text.encoding import DEFINITION, SETTINGS, Encoder, Ids
from meshrun.errors import InputError
from meshrun.files import atomic, json_sha256, write_json

if TYPE_CHECKING:
    import tokenizers

CHARACTERS, BYTES = "characters", "bytes"
END, MASK, UNKNOWN = "<|end|>", "<|mask|>", "<|unknown|>"


class Tokenizer(Encoder):
    @classmethod
    def of(cls, name: str, library: "tokenizers.Tokenizer", settings: Mapping[str, Any]) -> Self:
        """`settings` are transformers', with each special token as text that `library` knows."""
        library.no_padding()
        library.no_truncation()
        ids = {
            key.removesuffix("_token"): library.token_to_id(token)
            for key, token in settings.items()
            if key.endswith("_token")
        }
        end_id = ids.get("eos", ids.get("sep"))
        pad_id = ids.get("pad", end_id) or 0
        before, after = _template(library)
        own = {
            "name": name,
            "vocabulary": max(library.get_vocab().values()) + 1,
            "pad_id": pad_id,
            "end_id": end_id,
            "mask_id": ids.get("mask"),
            "start": before if before == [ids.get("bos")] or not after else [],
            "before": before,
            "after": after,
        }
        # With this class, transformers takes tokenizer.json as it is, whatever the model.
        settings = {**settings, "tokenizer_class": "PreTrainedTokenizerFast", "meshrun": own}
        if end_id is not None:
            settings["pad_token"] = library.id_to_token(pad_id)
        return cls(library.to_str(), settings)

    @classmethod
    def characters(cls, alphabet: str) -> Self:
        from tokenizers import decoders

        specials = {"eos_token": END, "mask_token": MASK, "unk_token": UNKNOWN}
        library = _without_merges(sorted(set(alphabet)), specials)
        library.decoder = decoders.Fuse()
        return cls.of(CHARACTERS, library, specials | {"split_special_tokens": True})

    @classmethod
    def bytes(cls) -> Self:
        from tokenizers import decoders, pre_tokenizers

        # The library writes a printable byte as itself, and the others as U+0100 and up, in order.
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        others = (letter for letter in letters if ord(letter) > 255)
        tokens = [chr(byte) if chr(byte) in letters else next(others) for byte in range(256)]
        library = _without_merges(tokens, specials := {"eos_token": END, "mask_token": MASK})
        library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        library.decoder = decoders.ByteLevel()
        return cls.of(BYTES, library, specials | {"split_special_tokens": True})

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """One that `save` wrote."""
        try:
            tokenizer = super().load(folder)
            if tokenizer.settings["meshrun"].pop("checksum") != tokenizer._checksum():
                raise ValueError("the checksum is wrong")
        except FileNotFoundError as error:
            raise InputError(f"{error.filename} is missing.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{Path(folder, DEFINITION)} or the {SETTINGS} beside it is damaged: {error}."
            ) from None
        return tokenizer

    def save(self, folder: Path) -> None:
        """The folder may hold other files, such as a model's."""
        with atomic(folder / DEFINITION) as draft:
            draft.write_bytes(self.definition.encode())
        own = self.settings["meshrun"] | {"checksum": self._checksum()}
        write_json(folder / SETTINGS, self.settings | {"meshrun": own})

    def _checksum(self) -> str:
        return json_sha256([self.sha256, self.settings])

    def tokens(self) -> list[str]:
        """By id. An id that is not in use has the empty text."""
        return [self.library.id_to_token(at) or "" for at in range(self.vocabulary)]

    def with_token(self, key: str, token: str) -> Self:
        """A copy with one more special token, such as a `mask_token`, after all the others."""
        library = type(self.library).from_str(self.definition)
        library.add_special_tokens([token])
        return self.of(f"{self.name} + {token}", library, self.settings | {key: token})

    def ids_of(self, texts: Sequence[str]) -> list[Ids]:
        """For the built-in ones, NumPy gives the library's ids many times as fast."""
        if self.name == BYTES:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        if self.name == CHARACTERS:
            codes = (np.frombuffer(text.encode("utf-32-le"), "<u4") for text in texts)
            return [self._ids_by_code.take(each) for each in codes]
        try:
            return super().ids_of(texts)
        except Exception as error:
            if type(error) is not Exception:  # the library raises Exception itself
                raise
            raise InputError(f"tokenizer: {self.name} cannot encode a text: {error}.") from None

    @cached_property
    def _ids_by_code(self) -> Ids:
        vocabulary = json.loads(self.definition)["model"]["vocab"]
        table = np.full(sys.maxunicode + 1, vocabulary[UNKNOWN], np.int32)
        for token, at in vocabulary.items():
            if len(token) == 1:
                table[ord(token)] = at
        return table


def id_in(config: Mapping[str, Any], key: str) -> int | None:
    """A special token's id in a model's config.json, which may list several."""
    value = config.get(key)
    value = value[0] if isinstance(value, list) and value else value
    return value if type(value) is int and value >= 0 else None


def _without_merges(tokens: Sequence[str], specials: Mapping[str, str]) -> "tokenizers.Tokenizer":
    import tokenizers

    vocabulary = {token: at for at, token in enumerate([*tokens, *specials.values()])}
    unknown = {key: token for key, token in specials.items() if key == "unk_token"}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], **unknown))
    library.add_special_tokens(list(specials.values()))
    return library


def _template(library: "tokenizers.Tokenizer") -> tuple[list[int], list[int]]:
    """The ids that the library puts before a text, and after it."""
    # Its last token is there for a vocabulary that drops the letter.
    encoding = library.encode(f"a {library.id_to_token(library.get_vocab_size() - 1)}")
    own = [at for at, added in enumerate(encoding.special_tokens_mask) if not added]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], encoding.ids)
