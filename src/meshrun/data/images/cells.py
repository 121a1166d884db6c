"""From a table's bytes to its rows of cells, as spreadsheets and scripts save them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice

from meshrun.data.storage.file import File, legible
from meshrun.errors import InputError
from meshrun.progress import size

MOST_BYTES, MOST_LINES, MOST_LINE_BYTES = 500_000_000, 5_000_000, 1_000_000
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_TITLE_ROWS = 100
_MOST_KEYS = 1000
Row = tuple[int, list[str]]  # its line, and its cells


def text_of(file: File) -> tuple[str, list[str]]:
    """With what to warn of."""
    from charset_normalizer import from_bytes

    if file.size > MOST_BYTES:
        raise InputError(f"{file.name} is past the limit of {size(MOST_BYTES)} for a table.")
    if file.size > 10 * MOST_LINE_BYTES:
        _check_lines(file, file.read(2 * MOST_LINE_BYTES))
    _check_lines(file, content := file.read())
    binary = content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b"))
    # With no threshold, the first encoding that fits is not refused for odd-looking text.
    fits = from_bytes(content, cp_isolation=_ENCODINGS, threshold=10, language_threshold=2)
    guess = next((fit for fit in fits if fit.encoding == "utf_8" and "\0" not in str(fit)), None)
    guess = guess or next((fit for fit in fits if re.search(r'\w"?[,;\t|]', str(fit))), None)
    if binary or (content and not guess):
        raise InputError(f"{file.name} is not a table in plain text. Save it as CSV, in UTF-8.")
    warning = f"{file.name} is not Unicode, and is read as Windows-1252. Check the class names."
    return str(guess or ""), [warning] * bool(guess and guess.encoding == "cp1252")


def _check_lines(file: File, content: bytes) -> None:
    if max(content.count(b"\n"), content.count(b"\r")) > MOST_LINES:
        raise InputError(f"{file.name} is past the limit of {MOST_LINES:,} lines for a table.")
    start = 0
    while (end := start + MOST_LINE_BYTES + 1) <= len(content):
        if not (start := 1 + max(content.rfind(mark, start, end) for mark in (b"\n", b"\r"))):
            raise InputError(f"{file.name} has a line past the limit of {size(MOST_LINE_BYTES)}.")


def rows_of(text: str, delimiter: str) -> Iterator[Row]:
    """Without the blank ones. A `csv.Error` starts with its line."""
    line, lines = 1, []

    def source() -> Iterator[str]:
        for each in io.StringIO(text, newline=None):
            lines.append(each)
            yield each

    try:
        for cells in csv.reader(source(), delimiter=delimiter, skipinitialspace=True):
            if len(lines) > 1 and sum(each.count('"') for each in lines) % 2:
                raise csv.Error("a quote is not closed")
            if any(cells := list(map(clean, cells))):
                yield line, cells
            line += len(lines)
            lines.clear()
    except csv.Error as error:
        reason = str(error)
        if "field limit" in reason:
            reason = f"a cell is past the limit of {csv.field_size_limit():,} characters"
            reason += ", or a quote is not closed" * (len(lines) > 1)
        raise csv.Error(f"line {line}: {reason}") from None


def top_of(text: str, delimiter: str) -> list[Row]:
    """The rows among which the header is. Their errors are left for the full reading."""
    top: list[Row] = []
    try:
        top.extend(islice(rows_of(text[:100_000], delimiter), _TITLE_ROWS))
    except csv.Error:
        return top
    return top


def records_of(file: File, text: str) -> tuple[list[str], list[Row]]:
    """The keys and the rows of JSON Lines."""
    places: dict[str, int] = {}
    rows = []
    for line, each in enumerate(io.StringIO(text, newline=None), 1):
        if not (each := clean(each)):
            continue
        try:
            record = json.loads(each, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{file.name}, line {line}: each line should be one JSON object.")
        for key in record:
            places.setdefault(key, len(places))
        if len(places) > _MOST_KEYS:
            raise InputError(f"{file.name} is past the limit of {_MOST_KEYS:,} different keys.")
        rows.append((line, [cell_of(record.get(key)) for key in places]))
    return list(places), rows


def cell_of(value: object) -> str:
    if isinstance(value, list):
        return "|".join(cell_of(each) for each in value if not isinstance(each, list))
    # JSON can hold half of a surrogate pair, which no file name or class can.
    return "" if value is None else clean(str(value).encode(errors="replace").decode())


def clean(cell: str) -> str:
    """Invisible marks come with text that was pasted, or with files that were joined."""
    return legible(cell).strip("\ufeff\u200b\x1a\0").strip()
