"""check the losses → time both environments, in turns → judge the ratio"""

import textwrap
from typing import Any

from prefect import flow
from prefect.artifacts import create_markdown_artifact

import meshrun
from tasks import steps


@flow
def regress(
    baseline: str,
    candidate: str,
    experiment: str = "mnist",
    threshold: float = 0.05,
    budget: float = 600,
    overrides: dict[str, Any] = {},
    candidate_overrides: dict[str, Any] = {},
) -> dict[str, Any]:
    """Check whether another environment trains more slowly, or to other losses.

    Args:
        baseline: The interpreter of the environment as it was.
        candidate: The interpreter of the environment to be judged.
        experiment: A name under `experiments` in params.yaml.
        threshold: The share of throughput whose loss is a regression.
        budget: The most seconds to measure for.
        overrides: Dotted keys of the experiment, for both sides.
        candidate_overrides: The same, for the candidate alone.
    """
    result = meshrun.regress(
        experiment,
        baseline,
        candidate,
        overrides=overrides,
        candidate_overrides=candidate_overrides,
        threshold=threshold,
        budget=budget,
        tags=steps.flow_tags(),
        on_tracked=steps.link_to_mlflow,
    )
    create_markdown_artifact(textwrap.indent(result["table"], "    "), key="regression")
    if result["verdict"] != "ok":  # so that the run is red, and automations can act on it
        raise meshrun.NotOkError(result)
    return result
