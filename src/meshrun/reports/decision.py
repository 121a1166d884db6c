"""A retraining's decision, for people: as plain text, and as Markdown."""

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from meshrun.errors import some
from meshrun.progress import aligned, size
from meshrun.reports.excerpts import printable

Decision = Mapping[str, Any]
Block = str | list[list[str]]  # a paragraph, or a table
_NAMES = {
    "data": "the data",
    "parameters": "the parameters",
    "code": "the model's code",
    "tokenizer": "the tokenizer",
    "gate": "the gate's settings",
}
_MOST_KEYS = 20


def why_training(changed: Sequence[str], *, first: bool) -> str:
    if changed:
        return f"Changed since the last attempt: {', '.join(_NAMES[key] for key in changed)}."
    return "There is no champion yet." if first else "Nothing has changed, and training is forced."


def headline(decision: Decision) -> str:
    name, number = decision["experiment"], decision["champion_version"]
    if decision["decision"] == "promoted":
        return f"Promoted: version {number} is the champion of {name}"
    state = (
        f"version {number} stays the champion of {name}" if number else f"{name} has no champion"
    )
    return f"{decision['decision'].capitalize()}: {state}"


def _sections(decision: Decision) -> Iterator[tuple[str, list[Block]]]:
    yield "", [decision["reason"]]
    if decision["decision"] == "unchanged":
        return
    yield "What changed", list(_changes(decision))
    if "unit" in decision["scores"]:
        yield "Scores", list(_losses(decision))
    elif decision["scores"]["examples"]:
        yield "Scores", list(_scores(decision))
    rows = [
        [check["name"], "passed" if check["passed"] else "FAILED", check["finding"]]
        for check in decision["checks"]
    ]
    yield "Checks", [[["check", "result", "finding"], *rows]]


def _changes(decision: Decision) -> Iterator[Block]:
    data, version = decision["data"], decision["compared_with"]
    sentences = list((_about_text if "unit" in data else _about_examples)(data, version))
    yield " ".join(sentences + ["There was no champion to compare with."] * (not version))
    for key, label in [("new_classes", "New classes"), ("lost_classes", "Classes that are gone")]:
        if data.get(key):
            yield f"{label}: {some(data[key], 10)}."
    if recipe := decision["recipe"]:
        rows = [[key, *((value or "none")[:80] for value in pair)] for key, pair in recipe.items()]
        more = [[f"and {len(rows) - _MOST_KEYS} more", "", ""]] * (len(rows) > _MOST_KEYS)
        yield [["setting", f"version {version}", "challenger"], *rows[:_MOST_KEYS], *more]
    if decision["revision"]:
        yield f"It was trained from the commit {decision['revision']}."


def _about_examples(data: Mapping[str, Any], version: int | None) -> Iterator[str]:
    yield f"The data has {data['examples']:,} examples in {data['classes']:,} classes."
    if "added" in data:
        yield (
            f"Since version {version}: {data['added']:,} added, {data['removed']:,} removed, "
            f"{data['relabelled']:,} relabelled."
        )


def _about_text(data: Mapping[str, Any], version: int | None) -> Iterator[str]:
    amount, count = _amount(data["size"], data), data["documents"]
    text = f"has {amount} in {count:,} different documents" if count else f"is one text of {amount}"
    if "size_before" in data:
        text += f", and that of version {version} had {_amount(data['size_before'], data)}"
    yield f"The data {text}."
    if "added" in data:
        yield f"Documents since then: {data['added']:,} added, {data['removed']:,} removed."
    if data.get("share_new") or data.get("share_gone"):
        new, gone = (
            f"about {share:.0%}" if share > 0.005 else "next to none"
            for share in (data["share_new"], data["share_gone"])
        )
        yield f"Of today's text {new} is new, and of that version's {gone} is gone."


def _amount(count: int, data: Mapping[str, Any]) -> str:
    return size(count) if data["unit"] == "byte" else f"{count:,} token{'s' * (count != 1)}"


def _roles(decision: Decision) -> dict[str, str]:
    champion = f"champion (version {decision['compared_with']})"
    return {"challenger": "challenger", "champion": champion}


def _losses(decision: Decision) -> Iterator[Block]:
    scores, data, left_out = decision["scores"], decision["data"], decision["left_out"]
    unseen = "neither has" if decision["compared_with"] else "it has not"
    more = f"; {_amount(left_out, data)} more were trained on or repeated, and are left out"
    yield (
        f"On {'a sample of ' * (scores['of'] == 'sample')}{_amount(scores['size'], data)} of "
        f"validation text that {unseen} trained on, in {scores['examples']:,} "
        f"piece{'s' * (scores['examples'] != 1)}{more * bool(left_out)}."
    )
    roles = _roles(decision) | {"guessing": "guessing by how common each token is"}
    rows = [
        [name, f"{scores[role]:.3f}", "{:.3f} to {:.3f}".format(*scores[f"{role}_interval"])]
        for role, name in roles.items()
        if role in scores
    ]
    if rows:
        yield [["model", f"loss, {scores['unit']}", "95% interval"], *rows]
    for role in _roles(decision):
        if lost := scores.get(f"{role}_lost"):
            yield (
                f"The {role}'s vocabulary cannot represent {_amount(lost, data)} of that text, "
                "which its loss includes at the cost of storing it as it is."
            )
    if "gain_needed" in scores:
        yield (
            "The smallest fall in the loss that these pieces could show at "
            f"{100 * decision['confidence']:g}% confidence is {100 * scores['gain_needed']:.2g}%."
        )


def _scores(decision: Decision) -> Iterator[Block]:
    scores, left_out = decision["scores"], decision["left_out"]
    unseen = "neither has" if "champion" in scores else "it has not"
    yield f"On {scores['examples']:,} validation examples that {unseen} trained on" + (
        f"; {left_out:,} more were trained on or repeated, and are left out." if left_out else "."
    )
    rows = [
        [name, f"{scores[role]:.2%}", "{:.2%} to {:.2%}".format(*scores[f"{role}_interval"])]
        for role, name in _roles(decision).items()
        if role in scores
    ]
    guessing = ["guessing the commonest class", f"{scores['guessing']:.2%}", ""]
    yield [["model", "accuracy", "95% interval"], *rows, guessing]
    level, least = f"at {100 * decision['confidence']:g}% confidence", scores["smallest_gain"]
    if least is None:
        yield f"So few examples cannot show any gain {level}. Add data, or raise validation."
        return
    text = f"The smallest gain that this many examples could show {level} is {_points(least)}"
    if not scores.get("losses"):
        yield f"{text}."
    else:
        needed = scores["gain_needed"]
        yield (
            f"{text}, for a challenger that loses no example. After losing {scores['losses']:,}, "
            + (f"it takes {_points(needed)}." if needed else "no gain would be enough.")
        )


def _points(share: float) -> str:
    return f"{100 * share:.3g} points"


def _render(
    decision: Decision,
    heading: Callable[[str], str],
    paragraph: Callable[[str], str],
    table: Callable[[list[list[str]]], str],
) -> str:
    parts = []
    for title, blocks in _sections(decision):
        parts += [heading(title)] * bool(title)
        parts += [
            paragraph(printable(block))
            if isinstance(block, str)
            else table([list(map(printable, row)) for row in block])
            for block in blocks
        ]
    return "\n\n".join(parts)


def as_text(decision: Decision) -> str:
    """Without the headline."""

    def table(rows: list[list[str]]) -> str:
        # The last column is wrapped, under itself.
        starts = aligned([[*row[:-1], "|"] for row in rows])
        return "\n".join(
            textwrap.fill(
                row[-1], 100, initial_indent=at[:-1], subsequent_indent=" " * (len(at) - 1)
            )
            or at[:-1].rstrip()
            for at, row in zip(starts, rows, strict=True)
        )

    return _render(decision, str.upper, lambda text: textwrap.fill(text, 100), table)


def as_markdown(decision: Decision) -> str:
    def table(rows: list[list[str]]) -> str:
        lines = [[_escaped(cell) for cell in row] for row in rows]
        lines.insert(1, ["---"] * len(rows[0]))
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    body, link = _render(decision, "### {}".format, _escaped, table), decision["mlflow_url"]
    ending = f"\n\n[Open the challenger's run in MLflow](<{link}>)" if link else ""
    return f"## {_escaped(headline(decision))}\n\n{body}{ending}\n"


def as_description(decision: Decision) -> str:
    """For a registered version: indented so as not to be read as Markdown, and cut to its limit."""
    return textwrap.indent(as_text(decision), "    ")[:5000]


def _escaped(text: str) -> str:
    """Class names and parameters stay text: no markup, and nothing that would become a link."""
    special = r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", " ".join(text.splitlines()), flags=re.IGNORECASE)
