"""One self-contained HTML page for some runs, and their figures as CSV."""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from meshrun.errors import InputError
from meshrun.files import atomic
from meshrun.formats import comparable
from meshrun.formats.record import Record
from meshrun.progress import size
from meshrun.reports import curves, findings
from meshrun.reports.excerpts import visible
from meshrun.reports.findings import Entry
from meshrun.sharding.plan import format_mesh

_MOST_DRAWN = 10  # runs whose curves and mistakes are shown: one for each colour
_COSTS = ("train_seconds", "compile_seconds", "peak_memory_bytes")
_LANGUAGE_FIGURES = (
    *(comparable.LOSS, comparable.BITS),
    *("test_loss", "test_perplexity", "test_bits_per_byte"),
)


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
    if classifiers := [entry for entry in entries if not entry.record.is_language_model]:
        target = findings.common_target(classifiers) if target is None else target
    elif target is not None:
        raise InputError("--target: it is a classifier's accuracy, and these are language models.")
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
    target: float | None,
) -> None:
    """`absent` are the runs that have no result, each with the reason."""
    language = {at: each for at, each in enumerate(entries) if each.record.is_language_model}
    classifiers = {at: each for at, each in enumerate(entries) if at not in language}
    drawn, units = entries[:_MOST_DRAWN], dict.fromkeys(entry.unit for entry in entries)
    render(
        "page.html",
        path,
        title=title,
        entries=entries,
        drawn=drawn,
        absent=absent,
        keys=findings.differing([entry.settings for entry in entries]),
        target=target,
        classifiers=classifiers and _of_classifiers(classifiers),
        language=language and _of_language_models(language),
        fastest={unit: max(e.speed for e in entries if e.unit == unit) for unit in units},
        samples=findings.sampled(drawn),
        scaling=findings.scaling(entries),
        plans=findings.plans(entries),
    )


def _of_classifiers(runs: Mapping[int, Entry]) -> dict[str, Any]:
    """`runs` are by their place among all, which gives each its colour."""
    ends = [end for entry in runs.values() for end in entry.accuracy("test")]
    marks = curves.ticks(min(ends), max(ends))
    return {
        "runs": runs,
        "other_data": len({entry.settings["data"] for entry in runs.values()}) > 1,
        "scale": (max(0, marks[0]), min(1, marks[-1])),
        "loss": _chart(runs, _training_loss, "{:g}"),
        "progress": _chart(runs, lambda e: [(p[1], p[3]) for p in e.digest["curve"]], "{:g}%"),
    }


def _of_language_models(runs: Mapping[int, Entry]) -> dict[str, Any]:
    measure = comparable.common_measure([entry.record for entry in runs.values()])
    shown = measure or comparable.LOSS
    return {
        "runs": runs,
        "measure": measure,
        "in_bits": measure == comparable.BITS,
        "time": measure and findings.time_to_loss(list(runs.values()), measure),
        "loss": _chart(runs, _training_loss, "{:g}"),
        "progress": _chart(runs, lambda e: [row[:2] for row in e.validations(shown)], "{:g}"),
    }


def _training_loss(entry: Entry) -> curves.Line:
    return [(point[0], point[2]) for point in entry.digest["curve"]]


def _chart(
    runs: Mapping[int, Entry], line_of: Callable[[Entry], curves.Line], style: str
) -> dict[str, Any] | None:
    if not (drawn := [at for at in runs if at < _MOST_DRAWN]):
        return None
    return curves.chart([line_of(runs[at]) for at in drawn], style) | {"runs": drawn}


def render(template: str, path: Path, **values: Any) -> None:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"size": size, "mesh": format_mesh, "as": lambda x, style: format(x, style)}
    pages.filters["visible"] = visible
    text = pages.get_template(template).render(values)
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_csv(path: Path, entries: Sequence[Entry], target: float | None) -> None:
    keys = findings.differing([entry.settings for entry in entries])
    figures = [_figures(entry, target) for entry in entries]
    names = list(dict.fromkeys(name for each in figures for name in each))
    rows: list[Sequence[object]] = [["run", *keys, *names]]
    for entry, each in zip(entries, figures, strict=True):
        rows.append([entry.name, *map(entry.settings.get, keys), *map(each.get, names)])
    # The byte order mark tells a spreadsheet that the file is UTF-8.
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream,
    ):
        csv.writer(stream).writerows([map(_without_formula, row) for row in rows])


def _figures(entry: Entry, target: float | None) -> dict[str, object]:
    costs = {name: entry.figures.get(name) for name in (f"{entry.unit}_per_second", *_COSTS)}
    if target is None or entry.record.is_language_model:
        return {name: entry.figures.get(name) for name in _LANGUAGE_FIGURES} | costs
    confusion: Mapping[str, str] = next(iter(entry.digest["confusions"]), {})
    return {
        **{
            f"{split}_accuracy{end}": figure
            for split in ("validation", "test")
            for end, figure in zip(("", "_low", "_high"), entry.accuracy(split), strict=True)
        },
        **costs,
        "target": target,
        "seconds_to_target": (entry.seconds_to(target) or [None])[0],
        "most_mistaken": confusion.get("actual"),
        "mistaken_for": confusion.get("predicted"),
    }


def _without_formula(cell: object) -> object:
    """Quote text that a spreadsheet would otherwise run as a formula."""
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+@-]", cell)
    return f"'{cell}" if risky and not re.fullmatch(r"-\d+(\.\d+)?", str(cell)) else cell
