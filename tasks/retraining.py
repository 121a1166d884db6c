"""The tasks of a retraining."""

import re

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

import meshrun
from tasks.steps import may_pass

patient = task(
    retries=3, retry_delay_seconds=[2, 10, 30], retry_condition_fn=may_pass, cache_policy=NO_CACHE
)


@patient
def is_due(attempt: meshrun.Retraining) -> bool:
    return attempt.is_due()


@patient
def push(attempt: meshrun.Retraining) -> None:
    attempt.push()


@task(cache_policy=NO_CACHE)
def train(attempt: meshrun.Retraining) -> None:
    attempt.train()


@task(cache_policy=NO_CACHE)
def decide(attempt: meshrun.Retraining) -> str:
    return attempt.decide()


def show(attempt: meshrun.Retraining) -> None:
    # Under one key, Prefect's Artifacts page lists an experiment's decisions as its history.
    name = re.sub(r"[^a-z0-9]", "-", attempt.result["experiment"].lower())
    decision = attempt.result["decision"].capitalize()
    create_markdown_artifact(attempt.markdown, key=f"decision-{name}", description=decision)
