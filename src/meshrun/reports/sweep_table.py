"""A sweep's trials and its outcome as plain text."""

from collections.abc import Mapping
from typing import Any

from meshrun.config.grid import format_value
from meshrun.progress import aligned
from meshrun.reports.tables import Row, paragraphs


def as_text(experiment: str, document: Mapping[str, Any]) -> str:
    lost = [row for row in document["trials"] if row["score"] is None]
    notes = [f"Trial {row['number']}: {outcome_of(row, document['monitor'])}" for row in lost]
    notes += ["Those are all the combinations that there are."] * document["exhausted"]
    ending = ["No trial finished."]
    if best := document["best"]:
        ending = [
            f"The best by {document['monitor']} is trial {best['number']}. "
            f"Its test accuracy is {best['result']['test_accuracy']:.2%}.",
            f"For experiments.{experiment} in params.yaml:",
            *(f"    {line}" for line in document["lines"]),
        ]
    return paragraphs(aligned(trial_rows(document)), notes, ending)


def trial_rows(document: Mapping[str, Any]) -> list[list[str]]:
    styles = {"steps": "{:,}", "validation_loss": "{:#.4g}", "validation_accuracy": "{:.2%}"}
    best, rows = document["best"], [["trial", *document["space"], "status", *styles]]
    for row in document["trials"]:
        status = "best" if best and best["number"] == row["number"] else row["status"]
        figures = (x.format(row["metrics"][k]) if row["metrics"] else "" for k, x in styles.items())
        settings = (format_value(row["settings"][key]) for key in document["space"])
        rows.append([str(row["number"]), *settings, status, *figures])
    return rows


def outcome_of(trial: Row, monitor: str) -> str:
    if trial["status"] == "ok":
        return f"{monitor} {trial['score']:.4g}"
    return f"{trial['status']}: {trial['reason']}"
