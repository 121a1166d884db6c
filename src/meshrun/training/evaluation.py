"""Score the saved model on the test split: what is reported is what is shipped."""

import time

import numpy as np

from meshrun.data.prepared import PreparedData
from meshrun.engines.interface import Engine
from meshrun.files import atomic
from meshrun.models import building
from meshrun.models.derived import DerivedModel
from meshrun.training.placement import Placement
from meshrun.training.run_folder import FORMAT, RunFolder
from meshrun.training.scoring import Scorer


def evaluate(engine: Engine, folder: RunFolder, data: PreparedData) -> dict[str, float]:
    plan, test = folder.read_plan(), data.split("test")
    saved, weights = building.load(folder.model)
    model = DerivedModel(saved)
    state = Placement(engine, plan, model).place(lambda variable: weights[variable.path])

    started = time.perf_counter()
    batches = [
        (probabilities.argmax(axis=1), probabilities.max(axis=1))
        for probabilities, _ in Scorer(engine, plan, model, state, test).outputs(state)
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
