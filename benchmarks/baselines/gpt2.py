"""GPT-2 124M on made-up tokens, as the built-in gpt and in plain PyTorch: `gpt2 SETTINGS`.

Both are without biases and dropout. Each line on stdin is a request, as for benchmarks.contender.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contender import serve

_ADAMW = {"name": "adamw", "learning_rate": 6e-4, "beta_1": 0.9, "beta_2": 0.95, "epsilon": 1e-8}


class Settings(NamedTuple):
    accelerator: str
    precision: str
    steps: int  # of a round
    rounds: int
    layers: int = 12
    heads: int = 12
    width: int = 768
    context: int = 1024
    vocabulary: int = 50304  # GPT-2's, rounded up to a multiple of 128 as in llm.c
    batch: int = 16

    @property
    def flops_a_token(self) -> int:
        """Of training, with attention, as in PaLM's appendix B."""
        weights = (12 * self.layers * self.width + self.vocabulary) * self.width
        return 6 * weights + 12 * self.layers * self.width * self.context


class Contender:
    """Each method returns the tokens a second of its rounds. One before them warms up."""

    def __init__(self, settings: Settings) -> None:
        self._given, random = settings, np.random.default_rng(0)
        shape = 4 * settings.batch, settings.context + 1
        self._rows = random.integers(settings.vocabulary, size=shape, dtype="int32")

    def ours(self, name: str) -> list[float]:
        from benchmarks.baselines.worker_run import DEFAULTS
        from meshrun import engines
        from meshrun.engines.starting import Options
        from meshrun.engines.variables import CORES
        from meshrun.formats.events import StepEnded
        from meshrun.formats.record import Settings as OfRun
        from meshrun.formats.run_folder import RunFolder
        from meshrun.formats.text_task import TextTask
        from meshrun.sharding.plan import Layout, PlacedVariable, Plan

        given, scratch = self._given, tempfile.TemporaryDirectory(prefix="meshrun-bench-")
        layout = Layout(given.accelerator, {"data": 1}, ["data"], given.batch)
        options = Options(Path(scratch.name, "cache"), False, cores=int(os.environ[CORES]))
        engine, folder = engines.start(name, layout, options), RunFolder(Path(scratch.name))
        from meshrun.models.keras import building
        from meshrun.models.keras.model import KerasModel
        from meshrun.objectives.language import LanguageModelling
        from meshrun.training.components import Components
        from meshrun.training.heartbeat import Heartbeat
        from meshrun.training.loop import Trainer

        task = TextTask.from_json(given._asdict() | {"objective": "causal_lm", "packing": True})
        keys = {"name": "gpt", "positions": "learned", "activation": "gelu"}
        keys |= {key: getattr(given, key) for key in ("layers", "heads", "width")}
        built = building.build(keys, [given.context], given.vocabulary, given.precision, task)
        model = KerasModel(built, engine, text=task, defers_logits=True)
        variables = [
            PlacedVariable(v.path, [*v.shape], 4, True, [], [*v.shape]) for v in built.weights
        ]
        plan = Plan(**vars(layout), variables=variables, optimizer_slots=2)
        steps = (1 + given.rounds) * given.steps
        experiment = DEFAULTS | {
            "optimizer": _ADAMW | {"weight_decay": 0.1, "clip_norm": 1.0},
            "schedule": {"name": "constant"},
            "batch_size": given.batch,
            "steps": steps,
            "repeat": steps,
            "log_every": given.steps,
            "checkpoint_every": None,
        }
        fields = {"tokens": self._rows[:, :-1], "targets": self._rows[:, 1:]}
        components = Components(model, LanguageModelling(), fields, fields)
        with scratch:
            Trainer(engine, plan, OfRun.from_json(experiment), components).train(
                folder, Heartbeat()
            )
            laps = [step.throughput for step in folder.events.of_kind(StepEnded) if step.throughput]
        return [given.context * lap for lap in laps[-given.rounds :]]

    def theirs(self, mode: str) -> list[float]:
        import torch

        from benchmarks.baselines.torch_gpt import Gpt, Size

        given = self._given
        device = "cuda" if given.accelerator == "gpu" else "cpu"
        torch.set_float32_matmul_precision("high")
        size = Size(given.layers, given.heads, given.width, given.context)
        model = Gpt(given.vocabulary, False, size).to(device)
        loss: Any = torch.compile(model) if mode == "compile" else model
        optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), 1e-8, 0.1, fused=True)
        batches, rates = torch.from_numpy(self._rows).long().to(device).split(given.batch), []
        for _ in range(1 + given.rounds):
            started = time.perf_counter()
            for step in range(given.steps):
                with torch.autocast(device, torch.bfloat16, given.precision == "bfloat16"):
                    value = loss(batches[step % len(batches)])
                value.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            value.item()
            tokens = given.steps * given.batch * given.context
            rates.append(tokens / (time.perf_counter() - started))
        return rates[1:]


if __name__ == "__main__":
    serve(lambda: Contender(Settings(*json.loads(sys.argv[1]))))
