"""meshrun's own training loop, with its events and checkpoints, from a hand-made run folder.

It stands in for `meshrun train` where only a worker's dependencies are installed.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.workloads import Workload
from meshrun import engines
from meshrun.engines.starting import Options
from meshrun.engines.variables import CORES
from meshrun.formats.events import StepEnded, Trained
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import Record
from meshrun.formats.run_folder import RunFolder
from meshrun.sharding.plan import Layout, PlacedVariable, Plan

DEFAULTS = {
    "epochs": 1,
    "repeat": 1,
    "rewrites": True,
    "profile": False,
    "seed": 0,
    "keep": "last",
    "monitor": "validation_loss",
    "log_every": 20,
    "checkpoint_every": 500,
}


def run(
    workload: Workload, precision: str, name: str, accelerator: str, data: str, **keys: Any
) -> dict[str, Any]:
    """The figures of its training and of its test pass. `laps` has each logged throughput."""
    with tempfile.TemporaryDirectory(prefix="meshrun-bench-") as scratch:
        folder, prepared = RunFolder(Path(scratch)), PreparedData.open(Path(data))
        layout = Layout(accelerator, {"data": 1}, ["data"], workload.batch_size)
        options = Options(Path(data).parent / name, False, cores=int(os.environ[CORES]))
        engine = engines.start(name, layout, options)
        from meshrun.models.keras import factory
        from meshrun.training.components import RunData, components_for
        from meshrun.training.evaluation import evaluate
        from meshrun.training.heartbeat import Heartbeat
        from meshrun.training.loop import Trainer

        model = {"name": workload.model}
        variables = [
            PlacedVariable(**each, spec=[], shard_shape=each["shape"])
            for each in factory.describe(model, workload.image_shape, workload.classes)["variables"]
        ]
        plan = Plan(**vars(layout), variables=variables, optimizer_slots=workload.slots)
        experiment = DEFAULTS | vars(workload) | {"model": model, "precision": precision} | keys
        record, heartbeat = Record.from_json({"experiment": experiment}), Heartbeat()
        components = components_for(
            engine, plan, record, RunData(record, prepared), folder.events, None, None
        )
        Trainer(engine, plan, record.settings, components).train(folder, heartbeat)
        test = evaluate(
            engine, plan, folder, components.objective, prepared.fields("test"), heartbeat
        )
        laps = [step.throughput for step in folder.events.of_kind(StepEnded) if step.throughput]
        return next(folder.events.of_kind(Trained)).to_json() | test | {"laps": laps}
