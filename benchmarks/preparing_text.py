"""`python -m benchmarks.preparing_text [MEGABYTES]`: the time and memory of preparing text.

Each format is prepared at that size, 100 MB by default, and at ten times that size.
"""

import json
import random
import shutil
import sys
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from benchmarks import harness

LINE_BYTES, GROUP_ROWS = 100, 100_000
LINES = {
    "txt": "{text}\n",
    "jsonl": '{{"text": "{text}", "label": {label}}}\n',
    "csv": "{text},{label}\n",
}


def rows() -> Iterator[dict[str, object]]:
    """Texts of about LINE_BYTES, no two alike."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=5)) for _ in range(5000)]
    texts = [" ".join(draw.choices(words, k=15)) for _ in range(10_007)]
    return ({"text": f"{texts[n % len(texts)]} {n}", "label": n % 7} for n in count())


def write(path: Path, size: int) -> None:
    wanted = islice(rows(), size // LINE_BYTES)
    if line := LINES.get(path.suffix[1:]):
        with path.open("w") as stream:
            stream.write("text,label\n" * (path.suffix == ".csv"))
            stream.writelines(map(line.format_map, wanted))
        return
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    with ParquetWriter(path, pa.schema({"text": pa.string(), "label": pa.int64()})) as writer:
        while group := list(islice(wanted, GROUP_ROWS)):
            writer.write_table(pa.Table.from_pylist(group))


def prepare(root: Path, suffix: str, size: int) -> tuple[float, int]:
    """The command's seconds and peak memory."""
    write(file := root / f"texts.{suffix}", size)
    datasets = {"datasets": {"texts": {"source": "text", "path": file.name}}}
    (root / "params.yaml").write_text(json.dumps(datasets))
    _, seconds, peak = harness.measured(root, "prepare", "texts")
    file.unlink()
    for name in ("data", ".dvc/cache"):
        shutil.rmtree(root / name)
    return seconds, peak


def main() -> None:
    small = 10**6 * int(sys.argv[1] if len(sys.argv) > 1 else 100)
    with harness.empty_workspace() as root:
        for suffix in [*LINES, "parquet"]:
            (_, few), (seconds, many) = (prepare(root, suffix, n) for n in (small, 10 * small))
            print(
                f"{suffix}: {10 * small / seconds / 1e6:.0f} MB/s; {few / 1e6:,.0f} MB of memory, "
                f"then {many / 1e6:,.0f} MB: {many / few:.2f} times (target 1.3)",
                flush=True,
            )


if __name__ == "__main__":
    main()
