"""The arguments that commands share."""

from typing import Annotated

from typer import Argument, Option

Experiment = Annotated[str, Argument(help="A name under `experiments` in params.yaml.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]
Set = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a key of the experiment: dotted keys, YAML values. Repeatable.",
    ),
]
