"""Run the saved model: what is reported is what is shipped."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.data.prepared import PreparedData
from meshrun.engines.interface import Engine, State
from meshrun.files import atomic
from meshrun.models import building
from meshrun.models.derived import DerivedModel
from meshrun.sharding.plan import Layout
from meshrun.training.placement import Placement
from meshrun.training.run_folder import FORMAT, RunFolder
from meshrun.training.scoring import Images, Scorer


def evaluate(engine: Engine, folder: RunFolder, data: PreparedData) -> dict[str, float]:
    plan, test = folder.read_plan(), data.split("test")
    saved, weights = building.load(folder.model)
    model = DerivedModel(saved)
    state = Placement(engine, plan, model).place(lambda variable: weights[variable.path])

    started = time.perf_counter()
    batches = [
        (probabilities.argmax(axis=1), probabilities.max(axis=1))
        for probabilities in Scorer(engine, plan, model, state, test.images).outputs(state)
    ]
    predicted, confidence = map(np.concatenate, zip(*batches, strict=True))
    seconds = time.perf_counter() - started
    with atomic(folder.predictions) as draft:
        np.savez(
            draft, version=FORMAT, label=test.labels, predicted=predicted, confidence=confidence
        )
    return {
        "test_accuracy": float((predicted == test.labels).mean()),
        "test_examples": len(predicted),
        "test_seconds": seconds,
    }


def probabilities(
    engine: Engine, layout: Layout, file: Path, images: Images
) -> Iterator[NDArray[Any]]:
    """With the whole model on every device, so that it needs no plan."""
    saved, weights = building.load(file)
    model = DerivedModel(saved)
    state = State._make(
        [engine.place(weights[variable.path], []) for variable in variables]
        for variables in (model.trainable, model.non_trainable, [])
    )
    return Scorer(engine, layout, model, state, images).outputs(state)
