"""The commands that use a trained run."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from meshrun.cli.options import RUN, Json
from meshrun.cli.terminal import show

Run = Annotated[str, Argument(metavar="RUN", help=RUN)]
Engine = Annotated[
    str | None,
    Option(metavar="NAME", help="By default the one that trained it, or else any installed one."),
]
Python = Annotated[str | None, Option(metavar="PATH", help="Run it in another environment.")]


def predict(
    model: Run,
    paths: Annotated[list[str], Argument(metavar="FILE...", help="Images, folders or archives.")],
    engine: Engine = None,
    python: Python = None,
    as_json: Json = False,
) -> None:
    """Label photos with a trained model."""
    from meshrun.workflows.predict import predict

    rows = predict(model, paths, engine=engine, python=python)
    width = max(len(row["label"]) for row in rows)
    lines = (
        f"{row['label']:<{width}}  {row['probabilities'][row['label']]:>6.1%}  {row['path']}"
        for row in rows
    )
    show(rows, "\n".join(lines), as_json=as_json)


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
    """Score a trained model on labelled photos."""
    from meshrun.reports.tables import by_class
    from meshrun.workflows.evaluate import evaluate

    scores = evaluate(model, dataset, split=split, engine=engine, python=python)
    summary = "Accuracy {accuracy:.2%} and macro-F1 {macro_f1:.2%}, on {examples:,} images"
    parts = [summary.format_map(scores), by_class(scores)]
    if mistakes := scores["mistakes"]:
        line = "\n  {path}: said {predicted} ({confidence:.0%}), is {actual}"
        parts.append("The most confident mistakes:" + "".join(map(line.format_map, mistakes[:5])))
    show(scores, "\n\n".join(parts), as_json=as_json)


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
