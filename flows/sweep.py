"""choose settings → train a trial → … → score the best on the test split"""

import textwrap
from typing import Any

from prefect import flow
from prefect.artifacts import create_markdown_artifact

import meshrun
from tasks import steps, variants


@flow
def sweep(
    experiment: str = "mnist",
    vary: dict[str, Any] = {},
    trials: int | None = None,
    seed: int | None = None,
    prune: bool = True,
    overrides: dict[str, Any] = {},
    resume: bool = False,
) -> dict[str, Any]:
    """Search an experiment's settings, and choose among them on validation.

    Args:
        experiment: A name under `experiments` in params.yaml.
        vary: For dotted keys, "LOW..HIGH", "log:LOW..HIGH" or a list of choices.
        trials: How many; by default 10.
        seed: Of the search; by default the experiment's.
        prune: End a trial that is behind the finished ones at a validation.
        overrides: Dotted keys for all trials, such as {"epochs": 2}.
        resume: Insist on going on with an unfinished sweep. The same parameters do so anyway.
    """
    with meshrun.start_sweep(
        experiment,
        vary,
        trials=trials,
        seed=seed,
        prune=prune,
        overrides=overrides,
        resume=resume,
        tags=steps.flow_tags(),
        on_tracked=steps.link_to_mlflow,
    ) as search:
        for number in search.remaining():
            variants.trial(search, number)
    create_markdown_artifact(textwrap.indent(search.result["table"], "    "), key="sweep")
    return search.result
