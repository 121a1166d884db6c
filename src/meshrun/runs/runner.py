"""Run a trained model in a worker. Inputs go through a file, so that memory does not grow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from meshrun.config.workspace import Workspace
from meshrun.data.images.photos import Form
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.errors import InputError
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import PADDING, TextTask
from meshrun.launch.local import WorkerSpec, run_worker
from meshrun.sharding.plan import Layout

_TEXTS_AT_ONCE, _IDS_AT_ONCE = 256, 2**20
_MOST_ROWS, _MOST_TOKENS, _MOST_LOGITS = 32, 2**12, 2**25  # of a batch, on each device


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class ModelFiles:
    file: Path
    code: Path | None
    card: dict[str, Any]
    workspace: Workspace  # for its caches; a throw-away one where there is none
    scratch: Path

    @property
    def classes(self) -> list[str]:
        return list(self.card["classes"])

    @property
    def form(self) -> Form:
        return Form(tuple(self.card["image_shape"]), self.card.get("resize", "stretch"))

    @property
    def text(self) -> TextTask | None:
        return self.task if "text" in self.card else None

    @property
    def task(self) -> TextTask:
        """Of a model that is known to take text."""
        return TextTask.from_json(self.card["text"])

    @property
    def tokenizer(self) -> Path | None:
        """Its folder, which lies beside the model's file."""
        named = self.text and self.text.tokenizer_sha256
        return RunFolder(self.file.parent).tokenizer if named else None

    @cached_property
    def encoder(self) -> Tokenizer:
        """The tokenizer in that folder."""
        if not (self.text and self.tokenizer):
            raise InputError(
                "this model takes no text: it was trained on ids, without a tokenizer. Name the "
                "one that made them under `tokenizer` in its experiment, and train it again."
            )
        tokenizer = Tokenizer.load(self.tokenizer)
        if tokenizer.sha256 != self.text.tokenizer_sha256:
            raise InputError(
                f"{self.tokenizer} is not the tokenizer that the model was trained with."
            )
        return tokenizer

    def cut_short(self, texts: Iterable[str]) -> int:
        """How many are longer than a classifier's row."""
        wider = (self.encoder.rows(batch, self.task.context + 1) for batch in _batches(texts))
        return sum(int((rows[:, -1] != PADDING).sum()) for rows in wider)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(texts)
    return iter(lambda: list(islice(remaining, _TEXTS_AT_ONCE)), [])


@dataclass(frozen=True)
class Runner:
    model: ModelFiles
    engine: str
    python: str
    accelerator: str
    devices: int

    def probabilities(self, images: Iterable[NDArray[np.uint8]]) -> NDArray[np.float32]:
        """One row an image."""
        if not (count := self._write(image[None] for image in images)):
            raise InputError("there is no readable image to run the model on.")
        height, width, _ = shape = self.model.form.shape
        each = 32 if self.accelerator != "cpu" or height * width < 4096 else 2
        self._run("predict", self._files | {"shape": shape}, count, each)
        return self._read(count)

    def probabilities_of_texts(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """One row a text, which is cut short as in training."""
        encoder, context = self.model.encoder, self.model.task.context
        return self._of_ids("classify", (encoder.rows(batch, context) for batch in _batches(texts)))

    def row_scores(self, rows: Rows) -> dict[str, NDArray[Any]]:
        """A language model's summed `loss`, `right` and `targets` for each row of `context` + 1
        padded ids. A row's masks depend on its position, as in a run's test."""
        size = _IDS_AT_ONCE // self.model.task.context + 1
        blocks = (rows[start : start + size] for start in range(0, len(rows), size))
        mask_rate = self.model.card.get("mask_rate")
        loss, right, targets = self._of_ids("score", blocks, mask_rate=mask_rate).T
        return {"loss": loss, "right": right.astype(np.int32), "targets": targets.astype(np.int32)}

    def generate(
        self, prompt: Sequence[int], receive: Callable[[list[int]], None], **options: Any
    ) -> None:
        """`receive` gets the ids as they come, up to the end token. If it raises, the worker is
        ended. `options` are those of `Generator.continued`."""
        window = self._checked(np.array(prompt[-self.model.task.context :]))
        (output := Path(self._files["output"])).write_bytes(b"")
        with output.open("rb") as stream:

            def read(_: int = 0) -> None:
                whole = (output.stat().st_size - stream.tell()) // 4 * 4
                receive(np.frombuffer(stream.read(whole), np.int32).tolist())

            given = {"prompt": window.tolist(), "output": str(output), **options}
            self._run("on_text", {"action": "generate", "given": given}, 1, 1, read)
            read()

    @property
    def _files(self) -> dict[str, str]:
        return {name: str(self.model.scratch / name) for name in ("inputs", "output")}

    def _checked(self, ids: NDArray[Any]) -> NDArray[np.int32]:
        if (largest := ids.max(initial=0)) >= (count := self.model.task.vocabulary):
            raise InputError(f"the id {largest} is beyond the model's {count:,} tokens.")
        return ids.astype(np.int32)

    def _of_ids(
        self, action: str, blocks: Iterable[NDArray[Any]], **options: Any
    ) -> NDArray[np.float32]:
        if not (count := self._write(map(self._checked, blocks))):
            raise InputError("there is no text to run the model on.")
        task, tokens = self.model.task, _MOST_TOKENS
        if task.is_language_model:
            tokens = min(tokens, _MOST_LOGITS // task.vocabulary)
        # A power of two, so that few sizes are ever compiled.
        each = max(1, min(_MOST_ROWS, tokens // task.context, 1 << (count - 1).bit_length()))
        self._run("on_text", {"action": action, "given": self._files | options}, count, each)
        return self._read(count)

    def _write(self, blocks: Iterable[NDArray[Any]]) -> int:
        count = 0
        with Path(self._files["inputs"]).open("wb") as stream:
            for block in blocks:
                stream.write(block.tobytes())
                count += len(block)
        return count

    def _read(self, count: int) -> NDArray[np.float32]:
        return np.fromfile(self._files["output"], np.float32).reshape(count, -1)

    def _run(
        self,
        job: str,
        arguments: dict[str, Any],
        count: int,
        each: int,
        watch: Callable[[int], None] = lambda process_id: None,
    ) -> None:
        """On `count` rows, with `each` of them on a device at a time."""
        model = self.model
        devices = min(self.devices, count) if self.accelerator == "cpu" else self.devices
        settings = {
            "model": str(model.file),
            "engine": self.engine,
            "layout": asdict(Layout(self.accelerator, {"data": devices}, ["data"], each * devices)),
            "cache": str(model.workspace.state("compiled")),
            "matmul_precision": model.card.get("matmul_precision"),
            **({"text": model.card["text"]} if model.text else {}),
        }
        spec = WorkerSpec(self.engine, self.accelerator, self.python, model.code)
        run_worker(job, arguments | settings, spec, watch=watch)
