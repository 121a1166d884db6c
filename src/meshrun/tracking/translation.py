"""What a run's record and events are called in MLflow."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from meshrun.training.events import Event

_LONGEST_VALUE = 6000  # MLflow's limit for a parameter; run.json has the whole value

# For each kind of event: the field that numbers its points, and the fields that are metrics.
_METRICS = {
    "step": ("step", ["loss", "learning_rate", "throughput"]),
    "epoch": ("epoch", ["train_loss", "train_accuracy", "validation_loss", "validation_accuracy"]),
    "compiled": (None, ["devices", "processes", "compile_seconds"]),
    "trained": (None, ["steps", "images_per_second", "train_seconds"]),
    "evaluated": (None, ["test_accuracy"]),
}


def metrics(event: Event) -> Iterator[tuple[str, float, int]]:
    """(name, value, step) for each figure in `event`."""
    counter, names = _METRICS.get(event["event"], (None, []))
    for name in names:
        if event.get(name) is not None:
            yield name, event[name], event[counter] if counter else 0


def parameters(record: Mapping[str, Any]) -> dict[str, str]:
    return dict(_dotted(record["experiment"])) | dict(
        _dotted({"dataset": record["data"]["recipe"]})
    )


def tags(record: Mapping[str, Any]) -> dict[str, str]:
    cpu = record["hardware"]["devices"][-1]
    found = {
        "dataset": record["experiment"]["dataset"],
        "data_fingerprint": record["data"]["fingerprint"],
        "dvc_hash": record["data"]["dvc_hash"],
        "hardware": record["hardware"]["summary"],
        "hardware.cpu_cores": cpu["cores"],
        "platform": record["platform"],
        "version": record["packages"],
        "git_commit": record["git"]["commit"],
        "git_dirty": record["git"]["dirty"],
        "mlflow.source.git.commit": record["git"]["commit"],
        "mlflow.source.name": f"meshrun {record['experiment_name']}",
        "mlflow.user": record["user"],
        **record["tags"],
    }
    return dict(_dotted({key: value for key, value in found.items() if value is not None}))


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value)
            yield f"{prefix}{key}", text[:_LONGEST_VALUE]
