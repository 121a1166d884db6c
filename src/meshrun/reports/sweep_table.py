"""A sweep's trials and its outcome as plain text."""

from collections.abc import Mapping
from typing import Any

from meshrun.config.grid import format_value
from meshrun.formats.comparable import BITS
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
            f"Its test {test_score(best['result'])}.",
            f"For experiments.{experiment} in params.yaml:",
            *(f"    {line}" for line in document["lines"]),
        ]
    return paragraphs(aligned(trial_rows(document)), notes, ending)


def test_score(result: Row) -> str:
    if result.get("test_perplexity") is None:
        return f"accuracy is {result['test_accuracy']:.2%}"
    text = "loss is {test_loss:.4f}, and its perplexity {test_perplexity:,.2f}".format_map(result)
    bits = result.get("test_bits_per_byte")
    return text + (f", which is {bits:.3f} bits a byte" if bits else "")


def trial_rows(document: Mapping[str, Any]) -> list[list[str]]:
    styles = {"steps": "{:,}", "validation_loss": "{:#.4g}"}
    if any(BITS in row["metrics"] for row in document["trials"]):
        styles[BITS] = "{:#.4g}"
    if BITS not in styles or document["monitor"] == "validation_accuracy":
        styles["validation_accuracy"] = "{:.2%}"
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
