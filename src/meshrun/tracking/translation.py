"""What a run's record and events are called in MLflow."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from meshrun.formats import events
from meshrun.formats.dotted import dotted
from meshrun.formats.events import GRADIENT_NORM
from meshrun.formats.record import Origin, Record

_EVERY_STEP = 10_000  # after this step, the loss too is sent only every `log_every` steps
_MOST_CLASSES = 100  # with metrics of their own; class_scores.json has them all

# The fields that are metrics, under their stored names. An objective's scores are too.
_METRICS: dict[type[events.Event], list[str]] = {
    events.StepEnded: ["loss", "learning_rate", "throughput"],
    events.Compiled: ["devices", "processes", "compile_seconds"],
    events.Trained: [
        *(
            "steps",
            "kept_epoch",
            "kept_step",
            "images_per_second",
            "tokens_per_second",
            "flops_per_image",
            "flops_per_second",
        ),
        *("train_seconds", "data_wait_share", "peak_device_memory_bytes"),
    ],
    events.Measured: ["peak_memory_bytes", "validation_bits_per_byte"],
    events.Extracted: ["features_computed", "feature_seconds"],
}


def metrics(event: events.Event, resumes: int = 0) -> Iterator[tuple[str, float, int]]:
    """(name, value, step) for each figure in `event`.

    A once-per-run figure takes the count of `resumes` as its step, so MLflow shows the latest.
    """
    step, figures = resumes, dict[str, Any]()
    match event:
        case events.StepEnded(throughput=None):  # a point costs MLflow 0.1 ms
            if event.step <= _EVERY_STEP and event.loss is not None:
                yield "loss", event.loss, event.step
            return
        case events.StepEnded():
            step, figures = event.step, {GRADIENT_NORM: event.scores.get(GRADIENT_NORM)}
        case events.EpochEnded():
            step, figures = event.position, dict(event.scores)
        case events.HostsTimed():
            for name, values in event.rates.items():
                yield from ((f"host_{at}/{name}", x, event.step) for at, x in enumerate(values))
        case events.Evaluated():
            figures = dict(event.scores)
            yield from _by_class(event.test_classes or {}, resumes)
    number = (event.round or 0) if isinstance(event, events.Timed) else 0
    yield from ((name, value, number) for name, value in (event.metrics or {}).items())
    stored = event.to_json()
    figures |= {name: stored.get(name) for name in _METRICS.get(type(event), [])}
    yield from ((name, value, step) for name, value in figures.items() if value is not None)


def _by_class(scores: Mapping[str, Any], step: int) -> Iterator[tuple[str, float, int]]:
    keys = [re.sub(r"\W+", "_", name)[:200] for name in scores]
    for at, each in enumerate(scores.values() if len(scores) <= _MOST_CLASSES else []):
        key = keys[at] if keys.count(keys[at]) == 1 else f"{keys[at]}-{at}"
        for figure in ("precision", "recall"):
            if each[figure] is not None:
                yield f"test_{figure}/{key}", each[figure], step


def model_card(record: Record) -> dict[str, Any]:
    """What it takes to use a run's model: a logged model's metadata."""
    data, task = record.trained_on, record.text
    order = "Outputs are in the order of `classes`, which are sorted as text: 1, 10, 2."
    card: dict[str, Any] = {"classes": data.classes}
    if data.classes:
        card["class_order"] = order
    if task:
        card |= {"text": task.to_json(), "lengths": task.lengths}
        card["mask_rate"] = record.settings.mask_rate
    else:
        card |= {"image_shape": data.image_shape, "resize": data.recipe.get("resize", "stretch")}
    return card | {
        "recipe": data.recipe,
        "engine": record.settings.engine,
        "matmul_precision": record.settings.matmul_precision,
        **({"module": record.module.to_json()} if record.module else {}),
    }


def tags(record: Record) -> dict[str, str]:
    began, data = record.beginning, record.data
    found = {
        "dataset": began.experiment.get("dataset"),
        "data_fingerprint": data and data.fingerprint,
        "dvc_hash": data and data.dvc_hash,
        "pretrained_sha256": record.pretrained_sha256,
        "init_from": record.origin and _origin_tags(record.origin),
        "hub_revision": record.module and record.module.hub_revision,
        "hardware": began.hardware.summary,
        "hardware.cpu_cores": began.hardware.devices[-1]["cores"],
        "platform": record.platform,
        "version": began.packages,
        "git_commit": record.git.commit,
        "git_dirty": record.git.dirty,
        "mlflow.source.git.commit": record.git.commit,
        "mlflow.source.name": f"meshrun {record.experiment_name}",
        "mlflow.user": record.user,
        **record.tags,
    }
    return dict(dotted({key: value for key, value in found.items() if value is not None}))


def _origin_tags(origin: Origin) -> dict[str, str]:
    found = {"name": origin.name, "run_id": origin.mlflow_run_id, "sha256": origin.model_sha256}
    return {key: value for key, value in found.items() if value}


def resume_tags(event: events.Resumed) -> dict[str, str]:
    facts = {k: v for k, v in event.to_json().items() if k not in ("number", "files", "time")}
    return dict(dotted({"resumes": event.number, f"resume.{event.number}": facts}))
