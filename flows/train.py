"""download → prepare → detect hardware → plan → train → evaluate"""

from typing import Any

from prefect import flow
from prefect.runtime import flow_run

import meshrun
from tasks import steps


@flow
def train(experiment: str = "mnist", overrides: dict[str, Any] = {}) -> dict[str, Any]:
    """Train and evaluate an experiment, and track it in MLflow.

    Args:
        experiment: A name under `experiments` in params.yaml.
        overrides: Dotted keys of the experiment, such as {"optimizer.learning_rate": 0.01}.
    """
    job = meshrun.load(experiment, overrides)
    data = steps.prepare(steps.download(job.dataset))
    hardware = steps.detect_hardware(wait_for=[data])
    plan = steps.plan(job, hardware)
    tags = {"prefect_flow_run": str(flow_run.name), "prefect_flow_run_id": str(flow_run.id)}
    with meshrun.start_run(
        job, data, hardware, plan, tags=tags, on_tracked=steps.link_to_mlflow
    ) as run:
        steps.evaluate(steps.train(run, wait_for=[plan]))
    return run.result


@flow
def train_mnist(experiment: str = "mnist", overrides: dict[str, Any] = {}) -> dict[str, Any]:
    """`train` under the name `train-mnist`, because Prefect names a deployment after its flow.

    Args:
        experiment: A name under `experiments` in params.yaml.
        overrides: Dotted keys of the experiment, such as {"optimizer.learning_rate": 0.01}.
    """
    return train.fn(experiment, overrides)
