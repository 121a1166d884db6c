"""The studies' outcomes and a classifier's scores as plain text, for terminals and MLflow."""

from collections.abc import Iterable, Mapping
from typing import Any

from meshrun.progress import aligned, size
from meshrun.reports.excerpts import printable

Row = Mapping[str, Any]
_FIGURES = {
    "validation_accuracy": ("validation", "{:.2%}".format),
    "test_accuracy": ("test", "{:.2%}".format),
    "validation_loss": ("val. loss", "{:.4f}".format),
    "validation_bits_per_byte": ("val. bits/byte", "{:.3f}".format),
    "test_loss": ("test loss", "{:.4f}".format),
    "test_perplexity": ("perplexity", "{:,.2f}".format),
    "test_bits_per_byte": ("bits/byte", "{:.3f}".format),
    "images_per_second": ("images/s", "{:,.0f}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "compile_seconds": ("compile", "{:.1f} s".format),
    "peak_memory_bytes": ("peak memory", size),
    "peak_device_memory_bytes": ("on a device", size),
}
FIGURES = list(_FIGURES)


def figures_of(result: Row) -> dict[str, Any]:
    """Those that a table shows of a run or a trial: what suits its objective and its data."""
    is_language_model = result.get("test_perplexity") is not None
    left_out = ["accuracy"] if is_language_model else ["loss"]
    left_out += ["images_per_second"] if result.get("tokens_per_second") else []
    names = (name for name in _FIGURES if not name.endswith(tuple(left_out)))
    return {name: result[name] for name in names if result.get(name) is not None}


def speed_of(figures: Row) -> str:
    unit = "tokens" if "tokens_per_second" in figures else "images"
    return f"{figures[f'{unit}_per_second']:,.0f} {unit}/s"


def comparison(document: Mapping[str, Any]) -> str:
    """One row a variant; with several seeds, their mean and standard deviation."""
    summary = document["summary"]
    shown = [name for name in _FIGURES if any(name in row["mean"] for row in summary)]
    rows = [["variant", "status", *(_FIGURES[name][0] for name in shown)]]
    for row in summary:
        partly = 0 < row["finished"] < row["runs"]
        status = f"{row['finished']} of {row['runs']} ok" if partly else row["status"]
        rows.append([row["name"], status, *(_figure(row, name) for name in shown)])
    seeds = document["seeds"]
    spread = [f"Each figure is the mean of {seeds} seeds ± their standard deviation."] * (seeds > 1)
    return paragraphs(
        aligned(rows), spread + document.get("notes", []), _reasons(document["variants"])
    )


def _figure(row: Row, name: str) -> str:
    values = (row[kind][name] for kind in ("mean", "deviation") if name in row[kind])
    return " ± ".join(map(_FIGURES[name][1], values))


def verification(document: Mapping[str, Any]) -> str:
    limits = document["limits"]
    rows = [["", "first loss", "any loss", ""]]
    rows.append(["limit", f"{limits['first_loss']:.0e}", f"{limits['loss']:.0e}", ""])
    cells = [*document["variants"], *document["sensitivity"]]
    for cell in cells:
        differences = [cell[key] for key in ("first_loss_difference", "max_difference")]
        texts = ["" if each is None else f"{each:.1e}" if each else "0" for each in differences]
        rows.append([cell["name"], *texts, cell["status"]])
    heading = f"Largest relative differences from: {document['reference']}"
    return paragraphs([heading, *aligned(rows)], _reasons(cells), [document["conclusion"]])


def regression(document: Mapping[str, Any]) -> str:
    rows = [["", "baseline", "candidate", "ratio", "90% interval", ""]]
    for name, figure in figures_of(document["figures"]).items():
        label, style = _FIGURES[name]
        rows.append([label, style(figure["baseline"]), style(figure["candidate"])])
        rows[-1] += [f"{figure['ratio']:.3f}", "{:.3f} to {:.3f}".format(*figure["interval"])]
        rows[-1].append("worse" * figure["worse"])
    floor, losses = 1 - document["threshold"], document["losses"]
    speed = {
        "ok": f"the candidate has at least {floor:g} of the baseline's",
        "regression": f"the candidate has under {floor:g} of the baseline's",
        "inconclusive": f"the time ran out with {floor:g} inside the interval. Raise --budget",
    }[document["throughput_verdict"]]
    agreement = {
        "ok": f"they agree, to {losses['max_difference'] or 0:.1e}.",
        "disagrees": f"they disagree: {losses['reason']}",
        "inconclusive": "they differ, but rounding alone moves them too. Try --set stop_at_step=5.",
    }[losses["status"]]
    if hidden := losses["not_compared"]:
        keys = ", ".join(hidden)
        agreement += f" That check gives both sides the same {keys}, so it does not test that."
    findings = [
        f"Throughput, after {len(document['rounds'])} rounds: {speed}.",
        f"Losses: {agreement}",
        f"Verdict: {document['verdict']}",
    ]
    return paragraphs(_packages(document["packages"]), aligned(rows), findings)


def tuning(experiment: str, document: Mapping[str, Any]) -> str:
    tried = [row for row in document["variants"] if row["status"] != "not tried"]
    shown = [
        name for name in _FIGURES if any(name in figures_of(row["result"] or {}) for row in tried)
    ]
    rows = [["trial", "status", "speed", *(_FIGURES[name][0] for name in shown)]]
    for row in tried:
        result = row["result"] or {}
        rows.append(
            [row["name"], row["status"], f"{result['relative_speed']:.0%}" if result else ""]
        )
        rows[-1] += [_FIGURES[name][1](result[name]) if name in result else "" for name in shown]
    left = len(document["variants"]) - len(tried)
    notes = [f"There was no time to try {left} more. Raise --budget to try them."] * bool(left)
    ending = ["No trial finished."]
    if document["lines"]:
        ending = [f"The fastest, for experiments.{experiment} in params.yaml:"]
        ending += [f"    {line}" for line in document["lines"]]
        if "batch_size" in document["best"]:
            ending.append("Remove batch_size_per_device if it is there: batch_size is global.")
    return paragraphs(aligned(rows), _reasons(tried) + notes, ending)


def _packages(packages: Mapping[str, Row], most: int = 12) -> list[str]:
    rows = [[name, *each.values()] for name, each in packages.items() if all(each.values())]
    lines = aligned([["package", "baseline", "candidate"], *rows]) if rows else []
    for side, other in [("baseline", "candidate"), ("candidate", "baseline")]:
        if only := [name for name, each in packages.items() if not each[other]]:
            more = f" and {len(only) - most} more, which --json lists" * (len(only) > most)
            lines.append(f"Only the {side} has: {', '.join(only[:most])}{more}")
    return lines or ["The two environments have the same packages."]


def _reasons(rows: Iterable[Row]) -> list[str]:
    return [f"{row['name']}: {row['reason']}" for row in rows if row["reason"]]


def paragraphs(*each: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in each if lines)


def by_class(scores: Mapping[str, Any], most: int = 30) -> str:
    """A table of each class's scores; of more than `most` classes, those with the lowest F1."""
    names = [name for name, each in scores["classes"].items() if each["f1"] is not None]
    shown = sorted(sorted(names, key=lambda name: scores["classes"][name]["f1"])[:most])
    lines = ["precision  recall      F1  examples  class"]
    for name in shown:
        each = scores["classes"][name]
        figures = (each[key] for key in ("precision", "recall", "f1"))
        cells = ["-" if figure is None else f"{figure:.1%}" for figure in figures]
        lines.append(
            "{:>9}  {:>6}  {:>6}  {:>8,}  {}".format(*cells, each["examples"], printable(name))
        )
    more = len(names) - len(shown)
    return "\n".join(lines + [f"and {more:,} classes with a higher F1"] * bool(more))
