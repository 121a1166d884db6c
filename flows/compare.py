"""detect hardware → expand the grid → train and evaluate each variant, one at a time"""

from typing import Any

from prefect import flow

import meshrun
from tasks import steps, variants


@flow
def compare(
    experiment: str = "mnist",
    vary: dict[str, Any] = {},
    seeds: int = 1,
    overrides: dict[str, Any] = {},
) -> dict[str, Any]:
    """Train variants of an experiment under one parent run in MLflow.

    Args:
        experiment: A name under `experiments` in params.yaml.
        vary: Values for dotted keys, such as {"devices": [1, 2]}. Every combination is run. The
            key `variant` takes names under `variants` in params.yaml.
        seeds: How many seeds each variant is run on.
        overrides: Dotted keys for all variants, such as {"epochs": 2}.
    """
    grid = variants.expand(
        meshrun.load(experiment, overrides), steps.detect_hardware(), vary, seeds
    )
    tags = steps.flow_tags()
    with meshrun.start_comparison(grid, tags=tags, on_tracked=steps.link_to_mlflow) as comparison:
        # They share the devices, so none may start before the last has ended. One that fails
        # leaves its task Failed, and the rest go on.
        for variant in grid.variants:
            variants.train(comparison, variant, return_state=True)
        variants.show(comparison)
    return comparison.result
