"""Run the saved model, so that the reported scores are those of the file that is shipped."""

import time
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Engine, State
from meshrun.files import atomic
from meshrun.formats.document import FORMAT
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import CAUSAL_LM, TextTask
from meshrun.models.interface import Model
from meshrun.objectives.interface import Arrays, Objective
from meshrun.sharding.plan import Layout, PlacedVariable, Plan
from meshrun.training.components import load_model
from meshrun.training.generation import samples
from meshrun.training.heartbeat import Heartbeat
from meshrun.training.saved_check import SavedModelCheck
from meshrun.training.scoring import Rows, Scorer, run_model, summaries_of


def evaluate(
    engine: Engine,
    plan: Plan,
    folder: RunFolder,
    objective: Objective,
    test: Arrays,
    heartbeat: Heartbeat,
    check: SavedModelCheck | None = None,
    text: TextTask | None = None,
) -> dict[str, Any]:
    """Check the saved model, and score it. Returns the fields of an `Evaluated` event."""
    model, state = placed_model(engine, folder.model, plan.variables, text)
    started, done, batches = time.perf_counter(), 0, []
    scorer = Scorer(engine, plan, summaries_of(model, objective), state, test, model.lengths)
    scorer.before_compiling = heartbeat.expect_pause
    for output in scorer.outputs(state):
        rows = {name: field[done : done + len(output)] for name, field in test.items()}
        batches.append(objective.predictions(output, rows))
        done += len(output)
        heartbeat.tick()
    heartbeat.expect_pause()
    predictions = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
    seconds = time.perf_counter() - started
    warning = check and check.run(model, state, scorer)
    if text and text.objective == CAUSAL_LM:
        predictions |= samples(engine, plan, model, state, text, test["tokens"])
    if heartbeat.host == 0:
        with atomic(folder.predictions) as draft:
            np.savez(draft, allow_pickle=False, version=FORMAT, **predictions)
    facts: dict[str, Any] = {"test_examples": done, "test_seconds": seconds}
    if warning:
        facts |= {"warnings": [warning], "tags": {"saved_model_warning": warning}}
    return objective.test_scores(predictions) | facts


def saved_outputs(
    engine: Engine, layout: Layout, file: Path, inputs: Rows
) -> Iterator[NDArray[Any]]:
    model, state = placed_model(engine, file)
    return run_model(engine, layout, model, state, {"inputs": inputs})


def placed_model(
    engine: Engine, file: Path, planned: Sequence[PlacedVariable] = (), text: TextTask | None = None
) -> tuple[Model, State]:
    """Load a model, and shard each variable as planned, or else replicate it.

    Variables are matched to the plan by position, since loading may change a path.
    """
    model, values = load_model(file, engine, text)
    arrays = {}
    for (variable, value), placed in zip_longest(values, planned[: len(values)]):
        fits = placed and placed.shape == list(value.shape)
        arrays[id(variable)] = engine.place(value, placed.spec if fits else [])
    ours, others = (
        [arrays[id(v)] for v in kind] for kind in (model.trainable, model.non_trainable)
    )
    return model, State(ours, others, [])
