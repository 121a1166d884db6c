"""From a file's bytes to its text, a block at a time."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO

from meshrun.errors import InputError
from meshrun.progress import size

BLOCK_BYTES = 2**18
MOST_DOCUMENT_BYTES = 100_000_000  # on a line or in a cell; a plain file has no limit
_PACKED = re.compile(
    rb"PK\x03\x04|\xd0\xcf\x11\xe0|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar(  )?\0", re.DOTALL
)


def unzipped(stream: IO[bytes]) -> IO[bytes] | gzip.GzipFile:
    return gzip.GzipFile(fileobj=stream, mode="rb") if starts_with(stream, b"\x1f\x8b") else stream


def starts_with(stream: IO[bytes] | gzip.GzipFile, magic: bytes) -> bool:
    start = stream.read(len(magic))
    stream.seek(0)
    return start == magic


def decoded(
    name: str, stream: IO[bytes] | gzip.GzipFile, on_windows_1252: Callable[[], None] | None = None
) -> Iterator[str]:
    """Without a byte order mark, and with every line ending as a line feed.

    `on_windows_1252` is for a table, which Excel may have saved so. It is called if it did.
    """
    first = stream.read(BLOCK_BYTES)
    if _PACKED.match(first):
        raise InputError(
            f"{name} is an archive or a workbook, and only gzip is read. "
            "Unpack it, or save it as CSV."
        )
    encoding = json.detect_encoding(first)
    if encoding.endswith(("-le", "-be")) and not on_windows_1252:
        encoding = "utf-8"  # with no mark, and no header to confirm it, zeros are not UTF-16
    decoder: codecs.IncrementalDecoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, position, is_ascii = 1, 0, encoding == "utf-8"
    for block in chain([first], iter(partial(stream.read, BLOCK_BYTES), b""), [b""]):
        position += len(block)
        if on_windows_1252 and is_ascii and not (is_ascii := block.isascii()):
            trial = codecs.getincrementaldecoder("utf-8")("ignore")
            valid = trial.decode(block, len(block) < BLOCK_BYTES)
            invalid = len(block) - len(valid.encode()) - len(trial.getstate()[0])
            # Two letters of Windows-1252 may be one of UTF-8 by chance.
            if invalid > len(valid) - len(valid.encode("ascii", "ignore")):
                decoder = codecs.getincrementaldecoder("cp1252")()
                on_windows_1252()
        try:
            text = newlines.decode(decoder.decode(block, not block), not block)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            place = f"line {line}, byte {position - len(error.object) + error.start}"
            raise _not_text(name, place, error.object[error.start]) from None
        if (at := text.find("\0")) >= 0:
            line += text.count("\n", 0, at)
            raise _not_text(name, f"line {line}", 0)
        line += text.count("\n")
        if text:
            yield text


def _not_text(name: str, place: str, byte: int) -> InputError:
    return InputError(
        f"{name}, {place}: the byte 0x{byte:02x} is not text in UTF-8. "
        "Save the file in UTF-8, or remove it."
    )


def whole_lines(name: str, blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Blocks that end with a line feed, each with the number of its first line."""
    line, begun = 1, list[str]()
    for block in blocks:
        if end := block.rfind("\n") + 1:
            yield line, "".join([*begun, block[:end]])
            line, begun = line + block.count("\n"), []
        begun.append(block[end:])
        if sum(map(len, begun)) > MOST_DOCUMENT_BYTES:
            raise InputError(
                f"{name}, line {line}: it is past the limit of {size(MOST_DOCUMENT_BYTES)} for a "
                "line. Put so long a text in a plain file."
            )
    if any(begun):
        yield line, "".join(begun) + "\n"
