"""download → prepare → detect hardware → plan → train → evaluate"""

from typing import Any

from prefect import flow

import meshrun
from tasks import steps


@flow
def train(
    experiment: str = "mnist",
    overrides: dict[str, Any] = {},
    revision: str | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Train and evaluate an experiment, and track it in MLflow.

    Args:
        experiment: A name under `experiments` in params.yaml.
        overrides: Dotted keys of the experiment, such as {"optimizer.learning_rate": 0.01}.
        revision: A git branch, tag or commit to take parameters and model code from.
        resume: Go on with the newest unfinished run. A retry goes on with its own anyway.
    """
    with meshrun.checked_out(revision) as workspace:
        job = meshrun.load(experiment, overrides, workspace)
        own = meshrun.unfinished_run(job, steps.flow_tags())
        if own or resume:
            job = meshrun.resumed(job, own)
        data = steps.prepare(steps.download(job.dataset))
        hardware = steps.detect_hardware(wait_for=[data])
        plan = steps.plan(job, hardware)
        with meshrun.start_run(
            job, data, hardware, plan, tags=steps.flow_tags(), on_tracked=steps.link_to_mlflow
        ) as run:
            steps.evaluate(steps.train(run, wait_for=[plan]))
    steps.show_texts(run)
    return run.result


@flow
def train_mnist(
    experiment: str = "mnist", overrides: dict[str, Any] = {}, resume: bool = False
) -> dict[str, Any]:
    """`train` under the name `train-mnist`, because Prefect names a deployment after its flow.

    Args:
        experiment: A name under `experiments` in params.yaml.
        overrides: Dotted keys of the experiment, such as {"optimizer.learning_rate": 0.01}.
        resume: Go on with the newest unfinished run. A retry goes on with its own anyway.
    """
    return train.fn(experiment, overrides, resume=resume)


@flow
def train_text(
    experiment: str = "shakespeare", overrides: dict[str, Any] = {}, resume: bool = False
) -> dict[str, Any]:
    """`train` under the name `train-text`.

    Args:
        experiment: A name under `experiments` in params.yaml, such as `tickets`.
        overrides: Dotted keys of the experiment, such as {"steps": 500}.
        resume: Go on with the newest unfinished run. A retry goes on with its own anyway.
    """
    return train.fn(experiment, overrides, resume=resume)
