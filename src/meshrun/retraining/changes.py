"""What a model is made from, and how that differs from the champion's."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.config.retraining import Retrain
from meshrun.data.images.example_index import ExampleIndex
from meshrun.data.images.examples import SPLITS
from meshrun.files import json_sha256
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import Record
from meshrun.formats.text_task import CLASSIFICATION
from meshrun.models import code
from meshrun.planning.job import Job
from meshrun.planning.pretrained import tokenizer_digest, weights_digest
from meshrun.runs.origins import origin_of
from meshrun.tracking.registry import ALIAS

Inputs = dict[str, str]
RECIPE = ("parameters", "code", "tokenizer")  # the last is an input only if it is in local files


def inputs_of(job: Job, data: PreparedData, settings: Retrain) -> Inputs:
    inputs: dict[str, Any] = {
        # Without defaults, so that a key which a later release adds is no change.
        "parameters": job.config.model_dump(mode="json", exclude_defaults=True),
        "code": [code.digests(job.code()), weights_digest(job)],
        "gate": settings.gate,
    }
    # The experiment's own runs are no input, or each attempt would call for another.
    origin = None if wants_champion(job, settings) else origin_of(job)
    if origin and origin.experiment != job.name:
        inputs["code"] = [inputs["code"], origin.model_sha256]
    if settings.from_champion:
        inputs["parameters"] = [inputs["parameters"], "from_champion"]
    if data.kind != "images" and (tokenizer := tokenizer_digest(job)):
        inputs["tokenizer"] = tokenizer
    content = _content(data, labelled=job.config.objective == CLASSIFICATION)
    return {"data": content[:16]} | {k: json_sha256(v)[:16] for k, v in inputs.items()}


def between(before: Inputs, now: Inputs) -> list[str]:
    """The inputs that differ."""
    return [key for key in now | before if before.get(key) != now.get(key)]


def _content(data: PreparedData, *, labelled: bool) -> str:
    """Documents keep the order of their files and rows, and a new order is no change."""
    if data.kind != "text" or data.is_one_text:
        return data.fingerprint
    labelled = labelled and bool(data.classes)
    splits = []
    for split in SPLITS:
        columns: list[NDArray[Any]] = [data.texts(split).digests()]
        columns += [data.labels(split)] if labelled else []
        order = np.lexsort(columns)
        splits.append([hashlib.sha256(column[order].tobytes()).hexdigest() for column in columns])
    return json_sha256([splits, labelled and data.classes])


def wants_champion(job: Job, settings: Retrain) -> bool:
    return settings.from_champion or names_champion(job)


def names_champion(job: Job) -> bool:
    return job.config.init_from == f"models:/{job.name}@{ALIAS}"


def in_data(
    now: ExampleIndex, champion: ExampleIndex | None, accepted: ExampleIndex | None
) -> dict[str, Any]:
    """`accepted` has the labels that the user accepted after the champion was trained."""
    size = {"examples": len(now.labels), "classes": len(now.classes)}
    if champion is None:
        return size
    unaccepted, compared = now.relabelled([champion, accepted] if accepted else [champion])
    lost = sorted(set(champion.classes) - set(now.classes))
    return size | {
        "added": int(np.isin(now.pictures, champion.pictures, invert=True).sum()),
        "removed": int(np.isin(champion.pictures, now.pictures, invert=True).sum()),
        "relabelled": now.relabelled([champion])[0] if accepted else unaccepted,
        "new_classes": sorted(set(now.classes) - set(champion.classes)),
        "lost_classes": lost,
        "labels_compared": compared,
        "unaccepted_labels": unaccepted,
        "unaccepted_lost_classes": [c for c in lost if not accepted or c in accepted.classes],
    }


def in_recipe(now: Record, champion: Record) -> dict[str, Sequence[Any]]:
    """From two runs' records: each parameter or file that differs, as it was and as it is."""
    before, after = (
        record.parameters()
        | {file: digest[:8] for file, digest in record.code.items()}
        | {"pretrained weights": (record.pretrained_sha256 or "")[:8]}
        | {"tokenizer's hash": ((record.text and record.text.tokenizer_sha256) or "")[:8]}
        for record in (champion, now)
    )
    return {
        key: [before.get(key), after.get(key)]
        for key in sorted({*before, *after})
        if before.get(key) != after.get(key)
    }
