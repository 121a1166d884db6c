"""Run a saved model of text. Inputs and outputs are files of raw numbers."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.engines.interface import Engine
from meshrun.formats.text_task import TextTask
from meshrun.models.sampling import until_end
from meshrun.objectives.language import LanguageModelling, Targets
from meshrun.sharding.plan import Layout
from meshrun.training.evaluation import placed_model
from meshrun.training.generation import Generator
from meshrun.training.scoring import Scorer, run_model, summaries_of


class TextJobs:
    def __init__(self, engine: Engine, layout: Layout, file: Path, task: TextTask) -> None:
        self._engine, self._layout, self._task = engine, layout, task
        self._model, self._state = placed_model(engine, file, text=task)

    def classify(self, inputs: str, output: str) -> None:
        """From rows of `context` ids to float32 probabilities."""
        fields = {"tokens": _rows(inputs, self._task.context)}
        with Path(output).open("wb") as stream:
            for batch in run_model(self._engine, self._layout, self._model, self._state, fields):
                stream.write(batch.astype(np.float32).tobytes())

    def score(self, inputs: str, output: str, mask_rate: float | None) -> None:
        """From rows of `context` + 1 ids to each one's loss, hits and targets, in float32."""
        fields = Targets(self._task, mask_rate).held_out(_rows(inputs, self._task.context + 1))
        model, state, objective = self._model, self._state, LanguageModelling()
        forward = summaries_of(model, objective)
        scorer = Scorer(self._engine, self._layout, forward, state, fields, model.lengths)
        with Path(output).open("wb") as stream:
            for batch in scorer.outputs(state):
                found = objective.predictions(batch, {})
                columns = [found[name] for name in ("loss", "right", "targets")]
                stream.write(np.stack(columns, axis=1).astype(np.float32).tobytes())

    def generate(self, prompt: list[int], output: str, **options: Any) -> None:
        """Append each int32 id as soon as it is drawn."""
        generator = Generator(self._engine, self._layout, self._model, self._state, self._task)
        with Path(output).open("ab", buffering=0) as stream:
            for token in until_end(generator.continued([prompt], **options), self._task.end_id):
                stream.write(np.int32(token).tobytes())


def _rows(file: str, width: int) -> NDArray[np.int32]:
    return np.asarray(np.memmap(file, np.int32, "r")).reshape(-1, width)
