"""The tokens of a data set, made once for each tokenizer and kept in .meshrun/tokens/."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from meshrun import progress
from meshrun.cache_files import read_cached_json, write_cached_json
from meshrun.config.workspace import Workspace
from meshrun.data.text.encoding import Ids
from meshrun.data.text.tokenising import CHUNK_BYTES, Chunk, tokenised_chunks
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.files import atomic, json_sha256, link_or_copy, remove, sha256_of
from meshrun.formats.prepared import PreparedData
from meshrun.formats.text_task import CLASSIFICATION
from meshrun.formats.tokens import FORMAT, MANIFEST, Tokens
from meshrun.locks import exclusively
from meshrun.threads import prefetched


class _Layout(NamedTuple):
    """What is stored of each document."""

    before: list[int]
    after: list[int]
    width: int | None = None  # a document is cut to this; None in a packed stream
    keeps_after: bool = False  # even when it is cut short


def tokens_of(
    workspace: Workspace,
    data: PreparedData,
    tokenizer: Tokenizer | None,
    objective: str,
    context: int,
    packing: bool,
) -> Tokens:
    """Ids need no tokenizer, and are always packed. A packed stream serves every `context`."""
    tokenizer = None if data.kind == "tokens" else tokenizer
    layout = _layout(data, tokenizer, objective, context, packing) if tokenizer else _Layout([], [])
    key = json_sha256([FORMAT, data.fingerprint, tokenizer and tokenizer.sha256, layout])
    folder = workspace.state("tokens") / key[:32]
    if _is_whole(folder):
        return Tokens.open(folder)
    with exclusively(workspace.state("tokens.lock"), "another command's tokenising"):
        if not _is_whole(folder):
            for left in folder.parent.glob(".draft-*"):  # by a process that was killed
                remove(left)
            with atomic(folder) as draft:
                draft.mkdir()
                splits = (
                    _tokenise(data, tokenizer, layout, draft) if tokenizer else _link(data, draft)
                )
                files = sorted(file.name for file in draft.iterdir())
                manifest = {
                    "version": FORMAT,
                    "context": context if layout.width else None,
                    "width": layout.width,
                    "splits": splits,
                    "files": dict(zip(files, _checksums(draft, files), strict=True)),
                }
                write_cached_json(draft / MANIFEST, manifest)
    return Tokens.open(folder)


def _layout(
    data: PreparedData, tokenizer: Tokenizer, objective: str, context: int, packing: bool
) -> _Layout:
    if objective == CLASSIFICATION:
        return _Layout(tokenizer.before, tokenizer.after, context, keeps_after=True)
    end = [] if data.is_one_text or tokenizer.end_id is None else [tokenizer.end_id]
    return _Layout(tokenizer.start, end, None if packing else context + 1)


def _checksums(folder: Path, names: Iterable[str]) -> list[str]:
    return list(prefetched(lambda name: sha256_of(folder / name), names, threads=2))


def _is_whole(folder: Path) -> bool:
    files = (read_cached_json(folder / MANIFEST, FORMAT) or {}).get("files")
    try:
        return files is not None and _checksums(folder, files) == list(files.values())
    except FileNotFoundError:
        return False


def _link(data: PreparedData, folder: Path) -> dict[str, Any]:
    splits = {}
    for split in data.manifest["splits"]:
        ids, file = data.ids(split), folder / f"{split}-ids.npy"
        assert isinstance(ids, np.memmap) and ids.filename
        link_or_copy(Path(ids.filename).resolve(), file)  # DVC may have made it a symbolic link
        largest = data.manifest["largest_id"][split]
        splits[split] = {"count": len(ids), "text_bytes": None, "cut_short": 0, "largest": largest}
    return splits


def _tokenise(
    data: PreparedData, tokenizer: Tokenizer, layout: _Layout, folder: Path
) -> dict[str, Any]:
    texts = {split: data.texts(split) for split in data.manifest["splits"]}
    total, done, shown = sum(each.nbytes for each in texts.values()), 0, time.monotonic()

    def report() -> None:
        detail = f"{progress.size(done)} of {progress.size(total)}"
        progress.report("tokenise", done, total, detail)

    splits, has_shown = {}, False
    for split, each in texts.items():
        with ExitStack() as files:
            writer = _Writer(files, folder / split, tokenizer, layout)
            for batch in tokenised_chunks(tokenizer, each.chunks(CHUNK_BYTES)):
                writer.add(batch)
                done += sum(chunk.text_bytes for chunk in batch)
                if time.monotonic() - shown > 2 and done < total:
                    shown, has_shown = time.monotonic(), True
                    report()
        splits[split] = writer.facts
    if has_shown:
        done = total
        report()
    return splits


class _Writer:
    """Writes one split."""

    def __init__(self, files: ExitStack, stem: Path, tokenizer: Tokenizer, layout: _Layout) -> None:
        def array(part: str, dtype: DTypeLike) -> Callable[[ArrayLike], None]:
            return files.enter_context(_growing(Path(f"{stem}-{part}.npy"), dtype))

        self._ids = array("ids", np.uint16 if tokenizer.vocabulary <= 2**16 else np.int32)
        self._places = layout.width and (array("starts", np.int64), array("lengths", np.int32))
        self._before, self._after, self._blank = (
            np.array(ids, np.int32) for ids in (layout.before, layout.after, [tokenizer.blank_id])
        )
        self._width = layout.width or sys.maxsize
        self._room = self._width - len(layout.before) - len(layout.after) * layout.keeps_after
        self._seen: int | None = None  # tokens of the document that is under way
        self._next_start = 0
        self.facts = {"count": 0, "text_bytes": 0, "cut_short": 0, "largest": -1}

    def add(self, batch: Sequence[Chunk]) -> None:
        parts, lengths = list[Ids](), list[int]()
        for ids, text_bytes, ends in batch:
            if self._seen is None:
                self._seen = 0
                parts.append(self._before)
            parts.append(kept := ids[: max(self._room - self._seen, 0)])
            # Of a text that is cut short, the share of the tokens stands for that of the bytes.
            is_all = len(kept) == len(ids)
            self.facts["text_bytes"] += text_bytes if is_all else text_bytes * len(kept) // len(ids)
            self._seen += len(ids)
            if ends:
                self.facts["cut_short"] += self._seen > self._room
                length = len(self._before) + min(self._seen, self._room)
                parts.append(last := self._after[: self._width - length])
                if self._places and not length + len(last):
                    parts.append(last := self._blank)
                lengths.append(length + len(last))
                self._seen = None
        self._ids(joined := np.concatenate(parts))
        self.facts["count"] += len(joined)
        self.facts["largest"] = int(joined.max(initial=self.facts["largest"]))
        if self._places:
            starts = np.cumsum([self._next_start, *lengths])
            self._next_start = int(starts[-1])
            add_starts, add_lengths = self._places
            add_starts(starts[:-1])
            add_lengths(lengths)


@contextmanager
def _growing(path: Path, dtype: DTypeLike) -> Iterator[Callable[[ArrayLike], None]]:
    """A function that appends to a .npy file. NumPy leaves room in a header for any length."""
    dtype = np.dtype(dtype)
    header = {"descr": dtype.str, "fortran_order": False, "shape": (0,)}
    with path.open("wb") as stream:

        def append(values: ArrayLike) -> None:
            stream.write(np.asarray(values, dtype).data)

        np.lib.format.write_array_header_1_0(stream, header)
        start = stream.tell()
        yield append
        count = (stream.tell() - start) // dtype.itemsize
        stream.seek(0)
        np.lib.format.write_array_header_1_0(stream, header | {"shape": (count,)})
