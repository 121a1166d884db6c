"""The one place in a worker that chooses the kind of model and the objective."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshrun.engines.interface import Engine
from meshrun.formats.event_log import EventLog
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import Record
from meshrun.formats.text_task import TextTask
from meshrun.formats.tokens import Tokens
from meshrun.lazy import Value
from meshrun.models.freezing import adapter_paths
from meshrun.models.interface import Model, Trunk, Variable
from meshrun.models.keras import factory
from meshrun.models.lora import WithAdapters
from meshrun.models.torch import factory as torch_factory
from meshrun.objectives.classification import Classification, balanced_weights
from meshrun.objectives.interface import Arrays, Objective
from meshrun.objectives.language import LanguageModelling, Targets
from meshrun.sharding.plan import Plan
from meshrun.training.batches import KEYS
from meshrun.training.features import Features

describe_model, load_keras_model = factory.describe, factory.load


class TextRows(NamedTuple):
    """What training must know of a split of text, beside its fields."""

    mean_length: float  # of a row, without its padding
    targets: Targets | None = None  # of a language model

    def completed(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | self.targets(batch["tokens"], batch[KEYS]) if self.targets else batch


class Components(NamedTuple):
    model: Model
    objective: Objective
    train: Arrays
    validation: Arrays
    trunk: Model | None = None  # if set, the inputs are its features, and `model` is the head
    output_axis: int = factory.OUTPUT_AXIS  # of a kernel
    text: TextRows | None = None


class RunData:
    """A run's prepared data, and for text its tokens, as its objective sees them."""

    def __init__(self, record: Record, prepared: PreparedData, tokens: Path | None = None) -> None:
        self.prepared, self._settings, self._task = prepared, record.settings, record.text
        self._tokens = Tokens.open(tokens) if tokens else None
        by_token = self._task and self._task.is_language_model
        self._targets = (
            Targets(self._task, self._settings.mask_rate) if by_token and self._task else None
        )

    def _rows(self, split: str) -> Any:
        assert self._tokens and self._task
        return self._tokens.rows(split, self._task.context)

    def fields(self, split: str) -> dict[str, Any]:
        """A language model's training rows get their targets at each step."""
        if not self._task:
            return self.prepared.fields(split)
        rows = self._rows(split)
        if not self._targets:
            return {"tokens": rows, "labels": self.prepared.labels(split)}
        return {"tokens": rows} if split == "train" else dict(self._targets.held_out(rows))

    def text_rows(self) -> TextRows | None:
        if not (self._task and self._tokens):
            return None
        return TextRows(self._tokens.mean_length("train", self._task.context), self._targets)

    def objective(self) -> Objective:
        settings, data, weights = self._settings, self.prepared, None
        if self._targets and self._tokens:
            return LanguageModelling(settings.label_smoothing, self._tokens.per_byte("test"))
        if settings.class_weight:
            weights = balanced_weights(data.labels("train"), len(data.classes))
        field = "tokens" if self._task else "images"
        return Classification(data.classes, settings.label_smoothing, weights, field)


def load_model(
    file: Path, engine: Engine, text: TextTask | None = None
) -> tuple[Model, Sequence[tuple[Variable, Value]]]:
    if file.suffix == ".keras":
        return factory.load(file, text, engine)
    return torch_factory.load(file, engine)


def _output_axis(record: Record) -> int:
    return 0 if record.module else factory.OUTPUT_AXIS


def _created(
    engine: Engine,
    plan: Plan,
    record: Record,
    data: PreparedData,
    pretrained: Path | None,
    initial: Path | None,
    *,
    cut_trunk: bool,
) -> tuple[Model, Trunk | None]:
    settings, shapes = record.settings, {v.path: v.shape for v in plan.variables}
    given = np.load(initial) if initial else {}
    if record.module:
        assert pretrained
        model, trunk = torch_factory.create(
            settings, engine, pretrained, given, cut_trunk=cut_trunk
        )
    else:
        model, trunk = factory.create(
            settings, data, engine, pretrained, given, cut_trunk=cut_trunk, text=record.text
        )
    if any(adapter_paths(variable.path)[0] in shapes for variable in model.trainable):
        lora, axis = settings.model["lora"], _output_axis(record)
        model = WithAdapters(model, shapes, lora, settings.seed, axis)
    return model, trunk


def uncut_model(
    engine: Engine,
    plan: Plan,
    record: Record,
    data: PreparedData,
    pretrained: Path | None,
    initial: Path | None = None,
) -> Model:
    """The model that a run trains, but with its trunk and in float32, as it is saved."""
    record = replace(record, experiment=record.experiment | {"precision": "float32"})
    return _created(engine, plan, record, data, pretrained, initial, cut_trunk=False)[0]


def components_for(
    engine: Engine,
    plan: Plan,
    record: Record,
    data: RunData,
    events: EventLog,
    pretrained: Path | None,
    features: Path | None,
    initial: Path | None = None,
) -> Components:
    """`pretrained` is an .npz file, and `features` the folder of the feature cache.

    `initial` is an .npz file of the weights that `init_from` gave, which come before all others.
    """
    settings, train, validation = record.settings, data.fields("train"), data.fields("validation")
    unchanging = settings.model.get("freeze") and not (settings.augment or record.text)
    cut_trunk = bool(features and unchanging and plan.processes == 1)
    model, trunk = _created(
        engine, plan, record, data.prepared, pretrained, initial, cut_trunk=cut_trunk
    )
    objective = data.objective()
    if trunk and features:
        keys = ("engine", "accelerator", "matmul_precision")
        facts = {key: record.experiment[key] for key in keys} | {"code": record.code}
        cached, (name,) = Features(engine, plan, trunk, facts, features), objective.inputs
        train[name], validation[name] = cached.of([train[name], validation[name]], events)
    frozen = trunk.model if trunk else None
    return Components(
        model, objective, train, validation, frozen, _output_axis(record), data.text_rows()
    )
