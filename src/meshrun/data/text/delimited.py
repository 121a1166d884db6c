"""The rows of CSV and TSV, as spreadsheets and scripts save them, a block at a time."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from meshrun.data.images.cells import clean, top_of
from meshrun.data.text.columns import Columns, Rows
from meshrun.data.text.decoding import BLOCK_BYTES, MOST_DOCUMENT_BYTES, whole_lines
from meshrun.errors import InputError
from meshrun.progress import size


class _Header(NamedTuple):
    line: int
    headings: list[str]
    delimiter: str


def delimited_rows(name: str, text: Iterable[str], columns: Columns) -> Iterator[Rows]:
    blocks = (block for _, block in whole_lines(name, text))
    start = next(blocks, "")
    if not (header := _header(start, columns)):
        return
    roles = columns.required(header.headings, f"{name}, line {header.line}")
    lines = chain.from_iterable(map(io.StringIO, chain([start], blocks)))
    top = list(islice(lines, header.line - 1, header.line + 1000))
    body = _body(name, csv.reader(chain(top, lines), **_dialect(top, header.delimiter)), header)
    while True:
        numbers, rows, held = [], [], 0
        with _long_cells():
            for line, cells in body:
                numbers.append(line)
                rows.append(cells)
                if (held := held + sum(map(len, cells)) + len(cells)) > BLOCK_BYTES:
                    break
        if not rows:
            return
        yield Rows(numbers, {role: [row[at] for row in rows] for role, at in roles.items()})


def has_header(start: str, columns: Columns) -> bool:
    """Only its first row counts: further down, prose may have a heading between two commas."""
    header = _header(start.lstrip().partition("\n")[0], columns)
    return header is not None and "text" in columns.among(header.headings)


@contextmanager
def _long_cells() -> Iterator[None]:
    """The limit is the whole process's, so it is put back before any other code runs."""
    before = csv.field_size_limit(MOST_DOCUMENT_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _header(start: str, columns: Columns) -> _Header | None:
    """The first row that has the most of the columns. Failing that, the first that is no title."""
    tops = [[_Header(*row, each) for row in top_of(start, each)] for each in ",;\t|"]
    rows = sorted(chain.from_iterable(tops), key=lambda row: (row.line, -len(row.headings)))
    if fitting := [row for row in rows if columns.among(row.headings)]:
        return max(fitting, key=lambda row: len(columns.among(row.headings)))
    wide = [row for row in rows if all(row.headings[:2]) and len(row.headings) > 1]
    return next(iter(wide or rows), None)


def _dialect(top: list[str], delimiter: str) -> dict[str, Any]:
    """`top` is the first lines, from the header on."""
    # Otherwise a space at the start of a text is a part of it.
    is_padded = f"{delimiter} " in top[0]
    dialect = {"delimiter": delimiter, "skipinitialspace": is_padded, "strict": True}
    if delimiter == "\t" and len({line.count("\t") for line in top if line.strip()}) == 1:
        with suppress(csv.Error), _long_cells():
            if len(list(csv.reader(top, delimiter="\t", strict=True))) == len(top):
                return dialect
        if "\t" in top[0]:  # scripts write TSV with no quoting, so its quotes are text
            return dialect | {"quoting": csv.QUOTE_NONE}
    return dialect


def _body(name: str, reader: Any, header: _Header) -> Iterator[tuple[int, list[str]]]:
    width, last, line = len(header.headings), header.headings[-1], header.line
    try:
        for cells in reader:
            if len(cells) != width:
                if any(map(str.strip, cells[width:])):
                    raise csv.Error("it has more cells than the header")
                cells = (cells + [""] * width)[:width]
            # Tables that were joined repeat their header.
            is_header = last in cells[-1] and list(map(clean, cells)) == header.headings
            if line > header.line and not is_header and "".join(cells).strip(" \t\n\x1a"):
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        reason = str(error)
        if "field limit" in reason:
            reason = f"a quote is not closed, or a cell is past {size(MOST_DOCUMENT_BYTES)}"
        elif "expected" in reason:
            reason = "a quote is not closed, or text follows it"
        raise InputError(
            f"{name}, line {line}: {reason}. Put quotes around a cell that holds "
            f"{header.delimiter!r} or a quote, and double the quotes in it."
        ) from None
