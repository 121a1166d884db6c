"""The arguments that commands share."""

from typing import Annotated, Any

from typer import Argument, Option

Experiment = Annotated[str, Argument(help="A name under `experiments` in params.yaml.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]
RUN = "A run's folder, its MLflow id or a prefix of it, a model URI, latest or best:EXPERIMENT."
_SET = "Override a key of the experiment: dotted keys, YAML values. Repeatable."
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=_SET)]


def listed(metavar: str, default: str) -> Any:
    """An option that takes values with commas between them."""
    return Option(metavar=metavar, help=f"By default{default}.", show_default=False)


Engines = Annotated[str, listed("A,B", ", all that are installed")]
