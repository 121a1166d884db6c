"""Each task is one call to meshrun. DVC caches the data, so Prefect caches nothing."""

import logging
import textwrap
from pathlib import Path
from typing import Any

from prefect import State, task
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

import meshrun

meshrun.log_to_prefect()
log = logging.getLogger("meshrun")


def may_pass(task: Any, task_run: Any, state: State[Any]) -> bool:
    """Retry a dropped connection, a busy lock or a killed worker; never a mistake or a NaN."""
    return isinstance(state.data, meshrun.TransientError)


@task(retries=3, retry_delay_seconds=[2, 5, 15], retry_condition_fn=may_pass, cache_policy=NO_CACHE)
def download(dataset: meshrun.Dataset) -> meshrun.Dataset:
    meshrun.download(dataset)
    return dataset


@task(retries=1, retry_delay_seconds=10, retry_condition_fn=may_pass, cache_policy=NO_CACHE)
def prepare(dataset: meshrun.Dataset) -> meshrun.PreparedData:
    return meshrun.prepare(dataset)


@task(name="detect hardware", cache_policy=NO_CACHE)
def detect_hardware() -> meshrun.Hardware:
    hardware = meshrun.detect_hardware()
    log.info("%s", hardware)
    return hardware


@task(cache_policy=NO_CACHE)
def plan(job: meshrun.Job, hardware: meshrun.Hardware) -> meshrun.Plan:
    resolved = meshrun.plan(job, hardware)
    log.info("%s", resolved)
    return resolved


@task(retries=1, retry_delay_seconds=5, retry_condition_fn=may_pass, cache_policy=NO_CACHE)
def train(run: meshrun.Run) -> meshrun.Run:
    """A retry goes on from the last checkpoint."""
    run.train()
    return run


@task(retries=1, retry_delay_seconds=2, retry_condition_fn=may_pass, cache_policy=NO_CACHE)
def evaluate(run: meshrun.Run) -> float:
    return run.evaluate()


def show_texts(run: meshrun.Run) -> None:
    """Of a run on text: what it wrote, and what it got most wrong."""
    for name in ("generated", "highest_losses", "mistakes"):
        if (file := Path(run.result["run_dir"], f"{name}.txt")).exists():
            # Indented, it is not read as Markdown.
            text = textwrap.indent(file.read_text(encoding="utf-8"), "    ")
            create_markdown_artifact(text, key=name.replace("_", "-"))


def flow_tags() -> dict[str, str]:
    return {"prefect_flow_run": str(flow_run.name), "prefect_flow_run_id": str(flow_run.id)}


def link_to_mlflow(url: str) -> None:
    log.info("MLflow run: %s", url)
    create_link_artifact(url, "Open the run in MLflow", key="mlflow-run")
