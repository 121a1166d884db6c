"""The rows of CSV and TSV, as spreadsheets and scripts save them, a block at a time."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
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


def delimited_rows(
    name: str, read: Callable[[], Iterable[str]], columns: Columns
) -> Iterator[Rows]:
    """`read` gives the text from its start, each time that it is called."""

    def blocks() -> Iterator[str]:
        return (block for _, block in whole_lines(name, read()))

    if not (header := _header(next(blocks(), ""), columns)):
        return
    roles = columns.required(header.headings, f"{name}, line {header.line}")

    def lines() -> Iterator[str]:
        return islice(chain.from_iterable(map(io.StringIO, blocks())), header.line - 1, None)

    dialect = _dialect(lines(), header.delimiter)
    body = _body(name, csv.reader(lines(), **dialect), header)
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
    possible = (_without_data(top, columns) for top in tops)
    rows = sorted(chain.from_iterable(possible), key=lambda row: (row.line, -len(row.headings)))
    if fitting := [row for row in rows if columns.among(row.headings)]:
        return max(fitting, key=lambda row: len(columns.among(row.headings)))
    wide = [row for row in rows if all(row.headings[:2]) and len(row.headings) > 1]
    return next(iter(wide or rows), None)


def _without_data(top: list[_Header], columns: Columns) -> Iterator[_Header]:
    """A row right under one that is as full may be data, of which a cell reads as a heading.

    It counts only with the text's own heading, or as the first row with several columns.
    """
    yield from top[:1]
    exact, has_fitted = columns._replace(text=columns.text or "text"), False
    for above, row in pairwise(top):
        has_fitted |= bool(columns.among(above.headings))
        filled = [sum(map(bool, each.headings)) for each in (above, row)]
        follows = row.line == above.line + 1 and filled[0] >= filled[1] > 1
        has_several = len(columns.among(row.headings)) > 1 and not has_fitted
        if not follows or has_several or "text" in exact.among(row.headings):
            yield row


def _dialect(lines: Iterator[str], delimiter: str) -> dict[str, Any]:
    """`lines` begin with the header."""
    header = next(lines)
    # Otherwise a space at the start of a text is a part of it.
    is_padded = f"{delimiter} " in header
    dialect = {"delimiter": delimiter, "skipinitialspace": is_padded, "strict": True}
    if delimiter == "\t" and "\t" in header and _quotes_are_text(lines, header.count("\t")):
        return dialect | {"quoting": csv.QUOTE_NONE}
    return dialect


def _quotes_are_text(lines: Iterable[str], tabs: int) -> bool:
    """Scripts write TSV with no quoting. It is read as quoted here, to see which is likelier.

    Against quoting speak errors, and cells whose lines are mostly whole rows. For it speak other
    cells with line breaks, and doubled quotes.
    """
    taken, whole, last, against = 0, 0, "", 0

    def counted() -> Iterator[str]:
        nonlocal taken, whole, last
        for last in lines:
            taken, whole = taken + 1, whole + (last.count("\t") == tabs)
            yield last

    reader = csv.reader(counted(), delimiter="\t", strict=True)
    with _long_cells():
        while True:
            taken = whole = 0
            try:
                cells = next(reader)
            except StopIteration:
                return against > 0
            except csv.Error:
                cells = []
            if taken > 1 or (not cells and last.strip()):
                against += 1 if 2 * whole > taken else -1
            elif '""' in last:
                written = last.rstrip("\n").split("\t")
                against -= any('"' in cell and cell not in written for cell in cells)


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
