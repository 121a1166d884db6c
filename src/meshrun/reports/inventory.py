"""The list of runs, and what takes the disk, as plain text."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshrun.formats.comparable import IN_THE_TARGETS
from meshrun.formats.text_task import CLASSIFICATION
from meshrun.progress import aligned, size
from meshrun.reports.excerpts import printable

Row = Mapping[str, Any]
MOST_ROWS = 20
_MOST_SETTINGS, _WIDEST_VALUE = 4, 24
_METRICS = {
    "validation_accuracy": "validation",
    "validation_loss": "val. loss",
    "test_accuracy": "test",
}
_LANGUAGE_METRICS = {
    "validation_loss": "val. loss",
    "validation_bits_per_byte": "val. bits/byte",
    "test_perplexity": "test perplexity",
}
_USAGE = {
    "runs": ("Runs", "RUN... or --keep N"),
    "checkpoints": ("Their checkpoints", "go with their runs, or alone with --checkpoints"),
    "mlflow_models": ("Models in MLflow", "go with their runs"),
    "mlflow_other": ("The rest of MLflow", "stays"),
    "caches": ("Caches", "--caches"),
    "data": ("Prepared data, DVC", "stays"),
}


def runs(rows: Sequence[Row], home: Path, sort: str | None, most: int | None) -> str:
    """A table for each experiment, of its first `most` runs."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["experiment"]].append(row)
    tables = [_table(name, group, home, sort, most) for name, group in groups.items() if name]
    damaged = [f"  {printable(row['reason'])}" for row in groups.get(None, [])]
    tables += ["\n".join(["Damaged", *_first(damaged, most)])] * bool(damaged)
    return "\n\n".join(tables) or "There are no runs yet. `meshrun train EXPERIMENT` makes one."


def _table(name: str, rows: Sequence[Row], home: Path, sort: str | None, most: int | None) -> str:
    shown = (rows if sort else _under_studies(rows))[:most]
    objectives = {row["objective"] for row in shown} - {None}
    has_language = bool(objectives - {CLASSIFICATION})
    metrics = _METRICS if CLASSIFICATION in objectives or not has_language else {}
    metrics = metrics | (_LANGUAGE_METRICS if has_language else {})
    metrics |= {sort: sort} if sort and sort not in (*metrics, "bytes") else {}
    values = defaultdict(set)
    for key in dict.fromkeys(key for row in shown for key in row["settings"]):
        values[key] = {_setting(row, key) for row in shown if not row["study"]}
    keys = sorted((key for key in values if len(values[key]) > 1), key=lambda k: -len(values[k]))
    keys, hidden = keys[:_MOST_SETTINGS], keys[_MOST_SETTINGS:]
    table = [["run", "id", "status", *metrics.values(), "size", *map(printable, keys)]]
    for row in shown:
        nested = row["parent"] and not sort
        label = (
            f"  {Path(row['run_dir']).name}" if nested else _short(row["run_dir"], home / "runs")
        )
        status = "PRUNED" if row["pruned"] else row["status"]
        table.append([printable(label), (row["mlflow_run_id"] or "-")[:8], status])
        table[-1] += [_figure(metric, row["metrics"].get(metric)) for metric in metrics]
        table[-1] += [size(row["bytes"]), *(_cut(_setting(row, key)) for key in keys)]
    total = size(sum(row["bytes"] for row in rows))
    lines = [f"{printable(name)}: {_count(len(rows), 'run')}, {total}", *aligned(table)]
    if more := len(rows) - len(shown):
        lines.append(f"and {more:,} more, which --all lists")
    if hidden:
        lines.append(f"They also differ in {printable(', '.join(hidden))}: see --json.")
    if has_language and (apart := [k for k in IN_THE_TARGETS if k in (*keys, *hidden)]):
        lines.append(f"Losses and perplexities are not comparable across {' or '.join(apart)}.")
    return "\n".join(lines)


def _under_studies(rows: Sequence[Row]) -> list[Row]:
    children, listed = defaultdict(list), {row["run_dir"] for row in rows}
    for row in rows:
        children[row["parent"] if row["parent"] in listed else None].append(row)
    return [each for top in children[None] for each in (top, *children[top["run_dir"]][::-1])]


def _figure(metric: str, value: float | None) -> str:
    if value is None:
        return ""
    if metric.endswith(("accuracy", "f1")):
        return f"{value:.2%}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _setting(row: Row, key: str) -> str:
    value = row["settings"].get(key, "")
    if key == "init_from" and re.fullmatch(r"[0-9a-f]{32}", str(value)):
        return str(value)[:8]
    if isinstance(value, float):
        return f"{value:.4g}"
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _cut(text: str) -> str:
    """A path, or a run's name, differs at its end."""
    return text if len(text) <= _WIDEST_VALUE else f"…{text[1 - _WIDEST_VALUE :]}"


def _short(path: str, base: Path) -> str:
    return path.removeprefix(f"{base}/")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _first(lines: Sequence[str], most: int | None) -> list[str]:
    more = len(lines) - len(lines[:most])
    return [*lines[:most], *[f"  and {more:,} more, which --json lists"] * bool(more)]


def cleaning(document: Row, home: Path, *, done: bool) -> str:
    usage = [
        [name, f"{size(document['usage'][key]):>9}", how] for key, (name, how) in _USAGE.items()
    ]
    parts = [["On the disk, before:" if done else "On the disk:", *_indented(usage)]]
    kept = {each["path"]: each["reason"] for each in document["kept"]}
    going = [
        [f"{size(item['bytes']):>9}", item["kind"], _short(item["path"], home)]
        for item in document["chosen"]
        if item["path"] not in kept
    ]
    if going:
        parts.append(["Removed:" if done else "To remove:", *_first(_indented(going), 50)])
    if kept:
        parts.append(
            ["Kept:", *_indented([[_short(path, home), why] for path, why in kept.items()])]
        )
    if not going:
        ending = "Nothing was removed." if done else "Nothing is chosen for removal."
    elif done:
        ending = f"Freed {size(document['freed_bytes'])}."
    else:
        ending = f"Nothing was removed. Add --yes to free {size(document['chosen_bytes'])}."
    return "\n\n".join("\n".join(part) for part in [*parts, [*document["notes"], ending]])


def _indented(rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"  {line}" for line in aligned([list(map(printable, row)) for row in rows])]
