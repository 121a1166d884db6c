"""The tasks of a comparison and of a sweep."""

import textwrap
from typing import Any

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

import meshrun


@task(name="expand the grid", cache_policy=NO_CACHE)
def expand(
    job: meshrun.Job, hardware: meshrun.Hardware, vary: dict[str, Any], seeds: int
) -> meshrun.Grid:
    return meshrun.expand(job, hardware, vary, seeds)


@task(name="variant", task_run_name="{variant.name}", cache_policy=NO_CACHE)
def train(comparison: meshrun.Comparison, variant: meshrun.Variant) -> dict[str, Any]:
    return comparison.run(variant)


@task(task_run_name="trial {number}", cache_policy=NO_CACHE)
def trial(search: meshrun.Sweep, number: int) -> dict[str, Any]:
    return search.run()


def show(comparison: meshrun.Comparison) -> None:
    # Indented, it is not read as Markdown.
    create_markdown_artifact(textwrap.indent(comparison.table, "    "), key="comparison")
