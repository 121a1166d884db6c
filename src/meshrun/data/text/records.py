"""The rows of JSON Lines and of Parquet, a block at a time."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from meshrun.data.text.columns import Columns, Rows
from meshrun.data.text.decoding import BLOCK_BYTES, whole_lines
from meshrun.errors import InputError
from meshrun.threads import CORES, prefetched

_PARSERS = min(CORES, 4)  # more would only wait for the thread that takes their rows
_MOST_ROWS = 4096  # of Parquet at a time, whose repeated texts are far larger once read


def json_rows(name: str, text: Iterable[str], columns: Columns) -> Iterator[Rows]:
    """The first object's keys are the columns."""
    blocks = (each for each in whole_lines(name, text) if each[1].strip())
    if not (start := next(blocks, None)):
        return
    line, first = next(_objects(name, *start), (1, {}))
    headings = list(first)
    roles = columns.required(headings, f"{name}, line {line}")
    keys = {role: headings[at] for role, at in roles.items()}
    if "split" not in keys.values():  # a text without one is for meshrun to place
        keys.setdefault("split", "split")
    yield _parsed(name, keys, start)
    types = {key: type(first.get(key)) for key in keys.values()}
    parse = partial(_parsed_by_arrow, name, keys, types)
    yield from prefetched(parse, blocks, ahead=1, threads=_PARSERS)


def _objects(name: str, first: int, block: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, each in enumerate(block.split("\n"), first):
        if not (each := each.strip("\ufeff\x1a \t")):
            continue
        try:
            record, reason = json.loads(each), "it is no JSON object"
        except (ValueError, RecursionError) as error:
            record, reason = None, f"it is not JSON ({getattr(error, 'msg', 'it is too large')})"
        if not isinstance(record, dict):
            raise InputError(
                f"{name}, line {line}: {reason}. Each line should be one object, such as "
                '{"text": "..."}.'
            )
        yield line, record


def _parsed(name: str, keys: dict[str, str], block: tuple[int, str]) -> Rows:
    found = dict(_objects(name, *block))
    for line, record in found.items():
        if keys["text"] not in record:
            raise InputError(f"{name}, line {line}: it has no key {keys['text']!r}.")
    cells = {role: [record.get(key) for record in found.values()] for role, key in keys.items()}
    return Rows(list(found), dict(cells))


def _parsed_by_arrow(
    name: str, keys: dict[str, str], types: dict[str, type], block: tuple[int, str]
) -> Rows:
    """Arrow parses on several cores. It names no line, so Python takes any unusual block."""
    import pyarrow as pa
    from pyarrow import json as arrow_json

    first, text = block
    content, count = text.encode(), text.count("\n")
    schema = pa.schema(
        {key: pa.int64() if kind is int else pa.string() for key, kind in types.items()}
    )
    with suppress(pa.ArrowException, UnicodeError):
        table = arrow_json.read_json(
            pa.BufferReader(content),
            arrow_json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
            pa.system_memory_pool(),
        )
        if len(table) == count and not table[keys["text"]].null_count:
            cells = {role: table[key].to_pylist() for role, key in keys.items()}
            return Rows(range(first, first + count), cells)
    return _parsed(name, keys, block)


def parquet_rows(name: str, stream: Any, columns: Columns) -> Iterator[Rows]:
    import pyarrow as pa
    from pyarrow import parquet

    done = 0
    try:
        # With a buffer, Arrow reads a page at a time, and not a whole row group.
        file = parquet.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)
        headings = file.schema_arrow.names
        keys = {role: headings[at] for role, at in columns.required(headings, name).items()}
        wanted = sorted(set(keys.values()))
        groups = (_batches(file, number, wanted) for number in range(file.num_row_groups))
        for batch in chain.from_iterable(groups):
            cells = {role: batch[key].to_pylist() for role, key in keys.items()}
            yield Rows(range(done + 1, done + 1 + len(batch)), cells)
            done += len(batch)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{name} is truncated or damaged, or is not Parquet, after row {done}: {error!s:.300}"
        ) from None


def _batches(file: Any, group: int, columns: list[str]) -> Iterable[Any]:
    about = file.metadata.row_group(group)
    rows = BLOCK_BYTES * about.num_rows // max(1, about.total_byte_size)
    yield from file.iter_batches(min(max(1, rows), _MOST_ROWS), [group], columns)
