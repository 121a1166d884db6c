"""Copied into every logged model of text, to answer its requests. It must not need meshrun."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.exceptions import MlflowException

_BATCH = 16


class TextModel:
    def __init__(
        self, model: Any, card: dict[str, Any], tokenizer: Path, encoding: Any, sampling: Any
    ) -> None:
        self._model, self._classes, self._task = model, card["classes"], card["text"]
        self._sampling, self._padding = sampling, encoding.PADDING
        self._encoder = encoding.Encoder.load(tokenizer) if self._task["tokenizer"] else None
        if self._encoder and self._encoder.sha256 != self._task["tokenizer_sha256"]:
            raise MlflowException(f"{tokenizer} is damaged: its checksum is wrong.")
        # Only a pretrained model has seen texts between its tokenizer's special tokens.
        self._is_published = (
            "module" in card and model.is_pretrained and self._task["is_models_own"]
        )
        if "module" in card:
            self._lengths = model.lengths
        else:
            self._lengths = [fixed] if (fixed := model.inputs[0].shape[1]) else card["lengths"]

    def predict(self, inputs: Any, params: dict[str, Any] | None = None) -> list[Any]:
        """An answer for each text, or without a tokenizer, for each list of ids."""
        given, options = np.asarray(inputs, object), params or {}
        if self._encoder:
            given = given.ravel()
            for at, text in enumerate(given):
                with _refusing(f"inputs[{at}]: "):
                    if not isinstance(text, str):
                        raise ValueError("it should be a string")
        if self._classes:
            return self._labels(given.tolist(), options)
        is_causal, answers = self._task["objective"] == "causal_lm", []
        if is_causal:
            with _refusing("params: "):
                self._sampling.check(
                    options["tokens"], options["temperature"], options["top_k"] or None
                )
        for at, each in enumerate(np.atleast_1d(given)):
            with _refusing(f"inputs[{at}]: "):
                answers.append(self._continued(each, options) if is_causal else self._filled(each))
        return answers

    def get_raw_model(self) -> Any:
        return self._model

    def _labels(self, texts: list[str], options: dict[str, Any]) -> list[Any]:
        assert self._encoder
        rows, classes = [], self._classes
        for start in range(0, len(texts), _BATCH):
            batch = self._encoder.rows(texts[start : start + _BATCH], self._task["context"])
            with _refusing():
                self._checked(batch[batch != self._padding])
            count, width = len(batch), (batch != self._padding).any(axis=0).sum()
            spare = (1 << (count - 1).bit_length()) - count  # each shape compiles
            batch = np.pad(batch[:, : self._length(width)], [(0, spare), (0, 0)], "edge")
            rows += self._model.predict_on_batch(batch)[:count].tolist()
        answers = [
            {
                "label": classes[np.argmax(row)],
                "probabilities": dict(zip(classes, row, strict=True)),
            }
            for row in rows
        ]
        return answers if options.get("probabilities") else [each["label"] for each in answers]

    def _continued(self, prompt: Any, options: dict[str, Any]) -> Any:
        sampling, encoder, end_id = self._sampling, self._encoder, self._task["end_id"]
        count, temperature, seed = (options[key] for key in ("tokens", "temperature", "seed"))
        top_k = options["top_k"]
        ids = sampling.prompt_of(
            self._checked(encoder.encode(prompt) if encoder else prompt), end_id
        )

        def next_logits(rows: Any) -> Any:
            return self._logits(rows)[0, sampling.last_places(rows)]

        length = sampling.length_for([ids], count, self._lengths)
        steps = sampling.continued(next_logits, [ids], length, count, temperature, seed, top_k)
        new = list(sampling.until_end(steps, end_id))
        if not encoder:
            return new
        continuation = sampling.Continuation(encoder.decode, ids)
        return continuation.add(new) + continuation.rest()

    def _filled(self, given: Any) -> Any:
        """Each mask becomes the likeliest other token, with all the masks in place."""
        encoder, mask_id, context = self._encoder, self._task["mask_id"], self._task["context"]
        before, after = encoder.start if encoder else [], []
        if encoder and self._is_published:
            before, after = encoder.before, encoder.after
        own = self._checked(self._with_masks(given) if encoder else given)
        if mask_id not in own:
            mask = encoder.decode([mask_id]) if encoder else f"the id {mask_id}"
            raise ValueError(f"it has no mask to fill in. Write {mask} for one")
        if len(ids := [*before, *own, *after]) > context:
            raise ValueError(f"it has {len(ids):,} tokens, and the model takes {context:,}")
        logits = self._logits(self._sampling.windows([ids], self._length(len(ids))))[0]
        logits[:, mask_id] = -np.inf
        likeliest = logits[len(before) :].argmax(axis=1).tolist()
        filled = [likeliest[at] if token == mask_id else token for at, token in enumerate(own)]
        return encoder.decode(filled) if encoder else filled

    def _with_masks(self, text: str) -> list[int]:
        encoder, mask_id = self._encoder, self._task["mask_id"]
        assert encoder
        # The built-in tokenizers read a special token's name as plain text.
        is_plain = encoder.settings.get("split_special_tokens")
        parts = text.split(encoder.decode([mask_id])) if is_plain else [text]
        found = (encoder.encode(part)[len(encoder.start) :] for part in parts)
        return [token for ids in found for token in (mask_id, *ids)][1:]

    def _checked(self, given: Any) -> list[int]:
        ids, count = np.array(np.asarray(given, object).tolist()), self._task["vocabulary"]
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError("it should be a list of ids, since the model has no tokenizer")
        if len(beyond := ids[(ids < 0) | (ids >= count)]):
            raise ValueError(f"the id {beyond[0]} is not among the model's {count:,} tokens")
        return list(ids.tolist())

    def _length(self, width: int) -> int:
        return int(min(length for length in self._lengths if length >= width))

    def _logits(self, rows: Any) -> Any:
        """A published model may have spare outputs, which stand for no text."""
        return np.array(self._model.predict_on_batch(rows)[..., : self._task["vocabulary"]])


@contextmanager
def _refusing(place: str = "") -> Iterator[None]:
    """So that the server answers with HTTP 400."""
    try:
        yield
    except ValueError as error:
        raise MlflowException.invalid_parameter_value(f"{place}{error}.") from None
