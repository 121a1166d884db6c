"""The training loop."""

import hashlib
import math
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from meshrun.data.prepared import PreparedData
from meshrun.engines.interface import Batch, Clock, Engine, State
from meshrun.models import building
from meshrun.models.derived import DerivedModel
from meshrun.models.frozen import trunk_and_head
from meshrun.models.initial import initial_value
from meshrun.threads import prefetched
from meshrun.training.batches import Epoch
from meshrun.training.features import Features
from meshrun.training.placement import Placement
from meshrun.training.program import ClassifierProgram
from meshrun.training.recorder import Recorder
from meshrun.training.run_folder import RunFolder
from meshrun.training.schedule import rate_factor
from meshrun.training.scoring import Scorer
from meshrun.training.validation import BestEpoch, balanced_weights, validate


class Trainer:
    def __init__(
        self,
        engine: Engine,
        folder: RunFolder,
        data: PreparedData,
        features: Path | None = None,
        pretrained: Path | None = None,
    ) -> None:
        """`features` is a folder to cache a frozen trunk's in, and `pretrained` an .npz file."""
        self._engine, self._folder = engine, folder
        self._plan = folder.read_plan()
        self._config = config = folder.read_record()["experiment"]
        self._pretrained = np.load(pretrained) if pretrained else {}
        self._examples, self._validation = data.split("train"), data.split("validation")
        self._steps_per_epoch = (
            len(self._examples.labels) * config["repeat"] // self._plan.batch_size
        )
        total = self._steps_per_epoch * config["epochs"]
        self._last_step = min(total, config["stop_at_step"] or total)
        self._build = partial(building.build, config["model"], data.image_shape, len(data.classes))
        rewrites = engine.rewrites if config["rewrites"] else None
        self._trunk: list[keras.Variable] = []
        model = self._build()
        if features and config["model"].get("freeze") and not config["augment"]:
            model = self._head_on_features(model, features)
        self._model = DerivedModel(
            model, rewrites, engine.mean_over_replicas, engine.fused, config["augment"]
        )
        self._class_weights = None
        if config["class_weight"]:
            self._class_weights = balanced_weights(self._examples.labels, len(data.classes))
        self._program = ClassifierProgram(
            self._model, config["optimizer"], config["label_smoothing"], self._class_weights
        )

    def _head_on_features(self, model: keras.Model, cache: Path) -> keras.Model:
        if not (parts := trunk_and_head(model)):
            return model
        trunk, head = parts
        settings = {key: self._config[key] for key in ("engine", "accelerator", "matmul_precision")}
        settings["code"] = self._folder.read_record().get("code")
        features = Features(self._engine, self._plan, trunk, self._start_of, settings, cache)
        splits = [self._examples, self._validation]
        self._examples, self._validation = features.of(splits, self._folder.events)
        self._trunk = trunk.weights
        return head

    def _placed(self) -> tuple[Placement, State, Batch, Clock]:
        """The initial state and the first step's inputs, on the devices."""
        placement = Placement(self._engine, self._plan, self._model, self._plan.optimizer_slots)
        state = placement.place(self._initial_value)
        epoch = self._epoch(1)
        batch, clock = self._inputs(epoch, 1)
        placement.check_batch(batch, epoch.batch(1))
        return placement, state, batch, clock

    def train(self) -> None:
        engine, plan, events = self._engine, self._plan, self._folder.events
        placement, state, batch, clock = self._placed()

        started = time.perf_counter()
        step_function = engine.compile_step(self._program, state, batch, clock)
        scorer = Scorer(engine, plan, self._model, state, self._validation.images)
        events.append(
            "compiled",
            compile_seconds=time.perf_counter() - started,
            devices=plan.devices,
            processes=self._config["processes"],
            last_step=self._last_step,
            device_names=engine.device_names,
        )
        self._before_training(state, batch)

        recorder = Recorder(
            engine, events, plan.batch_size, self._config["log_every"], self._last_step
        )
        best = BestEpoch(self._config["monitor"], self._config["early_stopping"])
        weights = None
        for number in range(1, math.ceil(self._last_step / self._steps_per_epoch) + 1):
            recorder.begin_epoch(number, started if number == 1 else time.perf_counter())
            epoch = self._epoch(number)
            steps = range(epoch.steps.start, min(epoch.steps.stop, self._last_step + 1))
            inputs = recorder.watching(prefetched(partial(self._inputs, epoch), steps))
            for step, (batch, clock) in zip(steps, inputs, strict=True):
                state, figures = step_function(state, batch, clock)
                recorder.add(step, self._learning_rate(step), figures)
                if step == 1:
                    self._after_first_step(state, scorer)
            scores = recorder.end_epoch() | self._validate(scorer, state, steps[-1])
            events.append("epoch", epoch=number, step=steps[-1], **scores)
            if best.improved(number, scores) or self._config["keep"] == "last":
                kept, accuracy = number, scores["validation_accuracy"]
                if self._config["keep"] == "best":
                    weights = {path: x.copy() for path, x in placement.weights(state).items()}
            if best.is_long_past(number):
                break

        placement.check(state)
        weights = weights or placement.weights(state)
        weights |= {variable.path: self._start_of(variable) for variable in self._trunk}
        self._keep(weights)
        events.append(
            "trained",
            steps=steps[-1],
            epochs=number,
            kept_epoch=kept,
            validation_accuracy=accuracy,
            images_per_second=recorder.meter.steady_rate,
            train_seconds=recorder.meter.seconds,
            data_wait_share=recorder.meter.waiting_share,
            weights_sha256=weights_sha256(weights),
            peak_device_memory_bytes=engine.peak_memory(),
        )

    # The next four are where `Probe` looks into a run.

    def _initial_value(self, variable: keras.Variable) -> NDArray[Any]:
        return self._start_of(variable)

    def _before_training(self, state: State, batch: Batch) -> None:
        pass

    def _after_first_step(self, state: State, scorer: Scorer) -> None:
        pass

    def _keep(self, weights: Mapping[str, NDArray[Any]]) -> None:
        building.save(self._build(), weights, self._folder.model)

    def _start_of(self, variable: keras.Variable) -> NDArray[Any]:
        if variable.path in self._pretrained:
            return np.asarray(self._pretrained[variable.path])
        return initial_value(variable, self._config["seed"])

    def _validate(self, scorer: Scorer, state: State, step: int) -> dict[str, float]:
        smoothing, labels = self._config["label_smoothing"], self._validation.labels
        return validate(scorer.outputs(state), labels, smoothing, self._class_weights, step)

    def _epoch(self, number: int) -> Epoch:
        seed, repeat = self._config["seed"], self._config["repeat"]
        return Epoch(self._examples, self._plan.batch_size, seed, number, repeat)

    def _learning_rate(self, step: int) -> float:
        config = self._config
        factor = rate_factor(config["schedule"], step - 1, self._steps_per_epoch, config["epochs"])
        return float(config["optimizer"]["learning_rate"] * factor)

    def _inputs(self, epoch: Epoch, step: int) -> tuple[Batch, Clock]:
        feed = self._engine.feed
        clock = np.array(step - 1, "int32"), np.array(self._learning_rate(step), "float32")
        return (
            Batch._make(feed(field, self._plan.batch_spec) for field in epoch.batch(step)),
            Clock._make(feed(field, []) for field in clock),
        )


def weights_sha256(weights: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for path in sorted(weights):
        digest.update(f"{path} {weights[path].dtype} {weights[path].shape}\n".encode())
        digest.update(weights[path].tobytes())
    return digest.hexdigest()
