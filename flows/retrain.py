"""look for a change → push the data → train a challenger → promote or reject it"""

from typing import Any

from prefect import flow

import meshrun
from tasks import retraining, steps


@flow(flow_run_name="retrain {experiment}")
def retrain(
    experiment: str = "mnist",
    force: bool = False,
    accept_labels: bool = False,
    revision: str | None = None,
    overrides: dict[str, Any] = {},
) -> dict[str, Any]:
    """Retrain if anything has changed, and promote the result if it is better.

    Args:
        experiment: A name under `experiments` in params.yaml.
        force: Train even if nothing has changed.
        accept_labels: Train, and take the data's labels and classes as right, however changed.
        revision: A git branch, tag or commit to take parameters and model code from.
        overrides: Dotted keys of the experiment, such as {"retrain.margin": 0.01}.
    """
    with meshrun.start_retraining(
        experiment,
        overrides,
        force=force,
        accept_labels=accept_labels,
        revision=revision,
        tags=steps.flow_tags(),
        on_tracked=steps.link_to_mlflow,
    ) as attempt:
        if retraining.is_due(attempt):
            retraining.push(attempt)
            retraining.train(attempt)
            retraining.decide(attempt)
    retraining.show(attempt)
    return attempt.result
