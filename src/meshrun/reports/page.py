"""One self-contained HTML page for some runs, and their figures as CSV."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from meshrun.files import atomic
from meshrun.formats.record import Record
from meshrun.progress import size
from meshrun.reports import curves, findings
from meshrun.reports.findings import Entry
from meshrun.sharding.plan import format_mesh

_MOST_DRAWN = 10  # runs whose curves and mistakes are shown: one for each colour
_FIGURES = ("images_per_second", "train_seconds", "compile_seconds", "peak_memory_bytes")


def write_report(
    digests: Sequence[Mapping[str, Any]],
    absent: Mapping[str, str],
    out: Path,
    csv: Path | None,
    target: float | None = None,
) -> dict[str, Any]:
    records = [Record.from_json(digest["record"]) for digest in digests]
    names = findings.unique_names([record.name for record in records])
    entries = list(map(Entry, names, map(_settings, records), digests))
    target = findings.common_target(entries) if target is None else target
    title = ", ".join(dict.fromkeys(record.experiment_name for record in records))
    write_page(out, f"Runs of {title}", entries, absent, target)
    if csv:
        write_csv(csv, entries, target)
    files = {"path": str(out.absolute()), "csv": csv and str(csv.absolute())}
    return files | {"runs": names, "target": target}


def _settings(record: Record) -> dict[str, str]:
    facts = {
        "data": record.trained_on.fingerprint[:12],
        "hardware": record.hardware.summary,
        "commit": (record.git.commit or "none")[:12],
    }
    facts |= {f"{name} version": version or "none" for name, version in record.packages.items()}
    facts |= {file: digest[:8] for file, digest in record.code.items()}
    return record.parameters() | facts


def write_page(
    path: Path,
    title: str,
    entries: Sequence[Entry],
    absent: Mapping[str, str],
    target: float,
) -> None:
    """`absent` are the runs that have no result, each with the reason."""
    drawn = entries[:_MOST_DRAWN]
    ends = [end for entry in entries for end in entry.accuracy("test")]
    marks = curves.ticks(min(ends), max(ends))
    render(
        "page.html",
        path,
        title=title,
        entries=entries,
        drawn=drawn,
        absent=absent,
        keys=findings.differing([entry.settings for entry in entries]),
        scale=(max(0, marks[0]), min(1, marks[-1])),
        target=target,
        loss=curves.chart([[(p[0], p[2]) for p in e.digest["curve"]] for e in drawn], "{:g}"),
        progress=curves.chart([[(p[1], p[3]) for p in e.digest["curve"]] for e in drawn], "{:g}%"),
        scaling=findings.scaling(entries),
        plans=findings.plans(entries),
    )


def render(template: str, path: Path, **values: Any) -> None:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"size": size, "mesh": format_mesh, "as": lambda x, style: format(x, style)}
    text = pages.get_template(template).render(values)
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_csv(path: Path, entries: Sequence[Entry], target: float) -> None:
    keys = findings.differing([entry.settings for entry in entries])
    splits, ends = ("validation", "test"), ("", "_low", "_high")
    heading = ["run", *keys, *(f"{split}_accuracy{end}" for split in splits for end in ends)]
    heading += [*_FIGURES, "target", "seconds_to_target", "most_mistaken", "mistaken_for"]
    rows: list[Sequence[object]] = [heading]
    for entry in entries:
        confusion: Mapping[str, str] = next(iter(entry.digest["confusions"]), {})
        rows.append(
            [
                entry.name,
                *map(entry.settings.get, keys),
                *(figure for split in splits for figure in entry.accuracy(split)),
                *map(entry.figures.get, _FIGURES),
                target,
                (entry.seconds_to(target) or [None])[0],
                *map(confusion.get, ("actual", "predicted")),
            ]
        )
    # The byte order mark tells a spreadsheet that the file is UTF-8.
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream,
    ):
        csv.writer(stream).writerows([map(_without_formula, row) for row in rows])


def _without_formula(cell: object) -> object:
    """Quote text that a spreadsheet would otherwise run as a formula."""
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+@-]", cell)
    return f"'{cell}" if risky and not re.fullmatch(r"-\d+(\.\d+)?", str(cell)) else cell
