"""The documents in a user's files, in their order, a few at a time."""

import gzip
import io
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import compress
from typing import IO, Literal, NamedTuple

from meshrun import progress
from meshrun.config.workspace import Workspace
from meshrun.data.images.cells import cell_of
from meshrun.data.images.examples import SPLITS, Skipped
from meshrun.data.images.split_names import plain_split
from meshrun.data.storage.identities import threads_for
from meshrun.data.storage.remote import RemoteFile
from meshrun.data.text.columns import Columns, Rows
from meshrun.data.text.decoding import BLOCK_BYTES, decoded, starts_with, unzipped
from meshrun.data.text.delimited import delimited_rows, has_header
from meshrun.data.text.listing import (
    JSON_LINES,
    NO_LABELS,
    PARQUET,
    PLAIN,
    Listing,
    TextFile,
    listed,
)
from meshrun.data.text.records import json_rows, parquet_rows
from meshrun.errors import InputError, unknown
from meshrun.threads import prefetched

_LONGEST_LABEL = 4096


class Document(NamedTuple):
    text: str
    label: str | None
    file: str
    line: int  # where it starts; in Parquet, its row


class Batch(NamedTuple):
    """Documents that follow one another in a file."""

    file: str
    lines: Sequence[int]
    texts: list[bytes]  # in UTF-8
    labels: Sequence[str] | None
    splits: Sequence[str | None]
    is_plain: bool = False  # it is a block of a plain file, which is one document
    is_unfinished: bool = False  # that document goes on in the next batch


def documents(
    path: str | Mapping[str, str],
    workspace: Workspace,
    text_column: str | None = None,
    label_column: str | Literal[False] | None = None,
) -> Iterator[Document]:
    """Of any file or folder that `source: text` reads. A plain file is one document."""
    listing = listed(path, workspace, by_class=label_column is not False)
    reader = Reader(listing, Columns(text_column, label_column), is_training=False)
    begun: list[bytes] = []
    for batch in reader.batches():
        if batch.is_unfinished:
            begun += batch.texts
            continue
        for at, text in enumerate(batch.texts):
            label = batch.labels[at] or None if batch.labels else None
            yield Document(b"".join([*begun, text]).decode(), label, batch.file, batch.lines[at])
            begun = []
    skipped = [f"Skipped {path}: {reason}." for path, reason in reader.listing.skipped]
    more = [f"Skipped {len(skipped) - 5:,} more."] * (len(skipped) > 5)
    for warning in [*reader.listing.warnings, *skipped[:5], *more]:
        progress.log.warning("%s", warning)


@dataclass
class Reader:
    """It adds what it leaves out, and what to warn of, to its listing."""

    listing: Listing
    columns: Columns
    is_training: bool = True  # so splits are read, and a blank label is refused
    _shown: float = field(default_factory=time.monotonic)
    _has_shown: bool = False

    def batches(self) -> Iterator[Batch]:
        files, done, is_empty = self.listing.files, 0, True
        total = sum(each.file.size for each in files)
        fetched: Iterator[bytes | None] = map(_fetched, files)
        if isinstance(files[0].file, RemoteFile):
            fetched = prefetched(_fetched, files, threads=threads_for([files[0].file]))
        in_split = Counter(each.split for each in files)
        for each, content in zip(files, fetched, strict=True):
            name, has_text = each.file.name, False
            try:
                with io.BytesIO(content) if content else each.file.opened() as stream:
                    for batch in self._of_file(each, stream):
                        has_text = True
                        yield batch
                        self._report(min(done + stream.tell(), total - 1), total)
            except OSError as error:
                raise InputError(f"cannot read {name}: {error.strerror or error}.") from None
            if not has_text and in_split[each.split] == 1:
                has_rows = any(skipped.path == name for skipped in self.listing.skipped)
                lack = "its column of texts is blank on every row" if has_rows else "it has no text"
                raise InputError(f"{name} is empty: {lack}.")
            if not has_text:
                self.listing.skipped.append(Skipped(name, "it is empty"))
            done, is_empty = done + each.file.size, is_empty and not has_text
        if is_empty:
            raise InputError(f"{files[0].file.name} is empty, and so are the other files.")
        if self._has_shown:
            self._shown = 0
            self._report(total, total)

    def _report(self, done: int, total: int) -> None:
        if time.monotonic() - self._shown > 2:
            self._shown, self._has_shown = time.monotonic(), True
            progress.report("read", done, total, f"{progress.size(done)} of {progress.size(total)}")

    def _of_file(self, each: TextFile, stored: IO[bytes]) -> Iterator[Batch]:
        name, stream = each.file.name, unzipped(stored)
        try:
            if each.format == PARQUET or starts_with(stream, b"PAR1\x15"):
                yield from self._of_table(each, parquet_rows(name, stream, self.columns), "row")
            elif each.format == JSON_LINES:
                yield from self._of_table(
                    each, json_rows(name, decoded(name, stream), self.columns)
                )
            elif each.format == PLAIN and not self._is_table(each, stream):
                yield from _of_plain(each, decoded(name, stream))
            else:
                read = partial(self._text_of_table, name, stream)
                yield from self._of_table(each, delimited_rows(name, read, self.columns))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(
                f"{name} is truncated or damaged, at or before byte {stored.tell()}: {error}."
            ) from None

    def _text_of_table(self, name: str, stream: IO[bytes] | gzip.GzipFile) -> Iterator[str]:
        def warn() -> None:
            warning = f"{name} is not Unicode, and is read as Windows-1252. Check its texts."
            self.listing.warnings += [warning] * (warning not in self.listing.warnings)

        stream.seek(0)
        return decoded(name, stream, warn)

    def _is_table(self, each: TextFile, stream: IO[bytes] | gzip.GzipFile) -> bool:
        """Excel calls its tables in UTF-16 .txt. Only a named column makes such a file one."""
        if each.label or not any(self.columns):
            return False
        start = next(decoded(each.file.name, stream, lambda: None), "")
        stream.seek(0)
        return has_header(start, self.columns) or (self.is_training and bool(self.columns.label))

    def _of_table(
        self, each: TextFile, table: Iterator[Rows], unit: str = "line"
    ) -> Iterator[Batch]:
        name, blank, first_blank = each.file.name, 0, 0
        for lines, cells in table:
            place = f"{name}, {unit}"
            texts = _encoded(cells["text"], lines, place)
            if not all(kept := list(map(bytes.strip, texts))):
                first_blank = first_blank or lines[kept.index(b"")]
                blank += kept.count(b"")
                lines, texts = list(compress(lines, kept)), list(compress(texts, kept))
                cells = {role: list(compress(column, kept)) for role, column in cells.items()}
            labels = self._labels(cells["label"], lines, place) if "label" in cells else None
            splits: Sequence[str | None] = [each.split] * len(texts)
            if "split" in cells and not each.split and self.is_training:
                splits = _splits(cells["split"], lines, place)
            if texts:
                yield Batch(name, lines, texts, labels, splits)
        if blank:
            reason = f"{unit} {first_blank} has no text" + f", nor have {blank - 1:,} more" * (
                blank > 1
            )
            self.listing.skipped.append(Skipped(name, reason))

    def _labels(self, cells: Sequence[object], lines: Sequence[int], place: str) -> list[str]:
        labels = list(map(_name_in, cells))
        if self.is_training and "" in labels:
            raise InputError(
                f"{place} {lines[labels.index('')]}: it has no label. Add one, or remove the row; "
                f"or {NO_LABELS}."
            )
        if len(longest := max(labels, key=len, default="")) > _LONGEST_LABEL:
            raise InputError(
                f"{place} {lines[labels.index(longest)]}: its label is past the limit of "
                f"{_LONGEST_LABEL:,} characters."
            )
        return labels


def _fetched(each: TextFile) -> bytes | None:
    """A small file of a bucket. Any other is opened when its turn comes."""
    is_small = isinstance(each.file, RemoteFile) and 0 < each.file.size <= BLOCK_BYTES
    return each.file.read() if is_small else None


def _of_plain(each: TextFile, blocks: Iterator[str]) -> Iterator[Batch]:
    labels = [each.label] if each.label else None
    batch = partial(Batch, each.file.name, [1], labels=labels, splits=[each.split], is_plain=True)
    held, has_text = "", False
    for block in blocks:
        if has_text:
            yield batch([held.encode()], is_unfinished=True)
            held = ""
        held, has_text = held + block, has_text or not block.isspace()
    if has_text:
        yield batch([held.encode()])


def _encoded(cells: Sequence[object], lines: Sequence[int], place: str) -> list[bytes]:
    texts = []
    try:
        for cell in cells:
            text = cell if type(cell) is str else _as_text(cell)
            if "\r" in text:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            texts.append(text.encode())
    except (UnicodeError, TypeError) as error:
        reason = "is not valid Unicode" if isinstance(error, UnicodeError) else str(error)
        raise InputError(f"{place} {lines[len(texts)]}: its text {reason}.") from None
    return texts


def _as_text(cell: object) -> str:
    if isinstance(cell, list | dict):
        raise TypeError(f"should be a string, and is {cell!r:.80}")
    return cell.decode() if isinstance(cell, bytes) else "" if cell is None else str(cell)


def _name_in(cell: object) -> str:
    """Of a class or a split. pandas stores a blank as NaN."""
    if isinstance(cell, list | dict):
        return cell_of(cell)
    return "" if cell != cell else _cleaned(cell)


@lru_cache(maxsize=4096, typed=True)
def _cleaned(cell: object) -> str:
    name = cell_of(cell.decode(errors="replace") if isinstance(cell, bytes) else cell)
    return " ".join(map(str.strip, name.splitlines()))  # a spreadsheet's cell may have lines


def _splits(cells: Sequence[object], lines: Sequence[int], place: str) -> list[str | None]:
    names = list(map(_name_in, cells))
    splits = {name: plain_split(name) for name in dict.fromkeys(names)}
    for name, split in splits.items():
        if name and not split:
            raise InputError(
                f"{place} {lines[names.index(name)]}: {unknown('split', name, SPLITS)}"
            )
    return [splits[name] for name in names]
