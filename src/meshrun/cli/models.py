"""The commands that use a trained run."""

import re
import sys
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from meshrun.cli.options import RUN, Json
from meshrun.cli.terminal import show
from meshrun.errors import InputError
from meshrun.reports.excerpts import printable, visible

Run = Annotated[str, Argument(metavar="RUN", help=RUN)]
Engine = Annotated[
    str | None,
    Option(metavar="NAME", help="By default the one that trained it, or else any installed one."),
]
Python = Annotated[str | None, Option(metavar="PATH", help="Run it in another environment.")]

_LONGEST_TEXT = 200  # characters, in a line of results


def _named(example: Mapping[str, Any]) -> str:
    if "path" in example:
        return str(example["path"])
    return printable(example["text"][:_LONGEST_TEXT]) + "..." * (
        len(example["text"]) > _LONGEST_TEXT
    )


class PredictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer's options take one value, and `--text` takes all up to the next option."""
        spelled, is_text, remaining = list[str](), False, iter(args)
        for argument in remaining:
            if is_text and not re.fullmatch(r"--[a-z-]*(=.*)?|-h", argument, re.DOTALL):
                spelled += ["--text", argument]
            else:
                is_text = argument.partition("=")[0] == "--text"
                spelled += [argument, *islice(remaining, int(argument == "--text"))]
        return super().parse_args(ctx, spelled)


def predict(
    model: Run,
    paths: Annotated[
        list[str] | None,
        Argument(metavar="FILE...", help="Images, folders or archives; or files of texts."),
    ] = None,
    text: Annotated[
        list[str] | None, Option(metavar="TEXT...", help="Texts to label, each in quotes.")
    ] = None,
    text_column: Annotated[
        str | None, Option(metavar="NAME", help="Of a table of texts. By default as in training.")
    ] = None,
    engine: Engine = None,
    python: Python = None,
    as_json: Json = False,
) -> None:
    """Label photos or texts with a trained model."""
    from meshrun.workflows.predict import predict

    if not (paths or text):
        raise InputError("there is nothing to label. Name a FILE, or give --text.")
    rows = predict(
        model, paths or (), texts=text or (), text_column=text_column, engine=engine, python=python
    )
    width = max(len(row["label"]) for row in rows)

    def line(row: Mapping[str, Any]) -> str:
        label = row["label"]
        return f"{printable(label):<{width}}  {row['probabilities'][label]:>6.1%}  {_named(row)}"

    show(rows, "\n".join(map(line, rows)), as_json=as_json)


def generate(
    model: Run,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    tokens: Annotated[
        int | None, Option(metavar="N", help="At most so many. By default 200.")
    ] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 takes the likeliest token. By default 0.8.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="S", help="By default 0.")] = None,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Draw from the K likeliest only.")
    ] = None,
    engine: Engine = None,
    python: Python = None,
    as_json: Json = False,
) -> None:
    """Continue a text with a trained language model."""
    from meshrun.workflows.generate import generate

    def write(piece: str) -> None:
        print(visible(piece) if sys.stdout.isatty() else piece, end="", flush=True)

    options = {"tokens": tokens, "temperature": temperature, "seed": seed, "top_k": top_k}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    on_text = None if as_json else write
    result = generate(model, prompt, on_text=on_text, engine=engine, python=python, **given)
    show(result, "", as_json=as_json)


def evaluate(
    model: Run,
    dataset: Annotated[
        str, Option(metavar="NAME|PATH", help="A name under `datasets` in params.yaml, or a path.")
    ],
    split: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="train, validation, test or all. By default test, if the data has one or is "
            "what the model was trained on; else all.",
        ),
    ] = None,
    engine: Engine = None,
    python: Python = None,
    as_json: Json = False,
) -> None:
    """Score a trained model on labelled photos or texts, or a language model on text."""
    from meshrun.workflows.evaluate import evaluate

    scores = evaluate(model, dataset, split=split, engine=engine, python=python)
    text = _token_scores(scores) if "perplexity" in scores else _class_scores(scores)
    show(scores, text, as_json=as_json)


def _token_scores(scores: Mapping[str, Any]) -> str:
    bits = ", {bits_per_byte:.3f} bits a byte" * (scores["bits_per_byte"] is not None)
    start, end = "Loss {loss:.4f}, perplexity {perplexity:,.2f}", " and accuracy {accuracy:.2%}"
    return (start + bits + end + ", on {tokens:,} tokens").format_map(scores)


def _class_scores(scores: Mapping[str, Any]) -> str:
    from meshrun.reports.tables import by_class

    summary = "Accuracy {accuracy:.2%} and macro-F1 {macro_f1:.2%}, on {examples:,} "
    noun = "texts" if "cut_short" in scores else "images"
    parts = [summary.format_map(scores) + noun, by_class(scores)]
    if mistakes := scores["mistakes"]:
        line = "\n  {}: said {predicted} ({confidence:.0%}), is {actual}"
        lines = (line.format(_named(each), **each) for each in mistakes[:5])
        parts.append("The most confident mistakes:" + "".join(lines))
    return visible("\n\n".join(parts))


def export(
    model: Run,
    out: Annotated[Path, Option(metavar="DIR", help="A new or an empty folder.")],
    as_json: Json = False,
) -> None:
    """Write a trained model in its own library's format, for use without meshrun."""
    from meshrun.workflows.export import export

    result = export(model, out)
    text = "\n  ".join([f"The model is in {result['path']}:", *result["files"]])
    show(result, text, as_json=as_json)


def restore(run: Run, as_json: Json = False) -> None:
    """Get a run's exact data from DVC, and add it and the run's parameters to params.yaml."""
    from meshrun.workflows.restore import restore

    result = restore(run)
    text = (
        f"The run's data is in {result['data']['path']}.\n"
        f"params.yaml now has it and the run's parameters. To train it again:\n"
        f"  meshrun train {result['name']}"
    )
    show(result, text, as_json=as_json)
