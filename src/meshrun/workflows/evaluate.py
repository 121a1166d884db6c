"""`meshrun evaluate`: score a trained model on a data set."""

from pathlib import Path
from typing import Any

from meshrun.config.workspace import Workspace
from meshrun.data.images.examples import SPLITS, split_named
from meshrun.errors import InputError, unknown
from meshrun.runs.saved_model import open_saved_model
from meshrun.workflows.evaluation.datasets import dataset_for
from meshrun.workflows.evaluation.photos import photo_scores
from meshrun.workflows.evaluation.texts import text_scores


def evaluate(
    model: str | Path,
    dataset: str | Path,
    *,
    split: str | None = None,
    engine: str | None = None,
    python: str | None = None,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """Returns what `meshrun evaluate --json` prints.

    `dataset` is a name in params.yaml, or a path. By default all of it is scored, unless it has a
    test split of its own or is what the model was trained on: then only that split.
    """
    if split and split != "all" and not split_named(split):
        raise InputError(f"--split: {unknown('split', split, [*SPLITS, 'all'])}")
    with open_saved_model(model, workspace) as trained:
        runner, found = trained.runner(engine, python), dataset_for(str(dataset), trained)
        scores = text_scores if trained.text else photo_scores
        return {"dataset": found.name, **scores(trained, runner, found, split)}
