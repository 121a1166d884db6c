"""digest.json: all that a report shows of a run, small enough to keep in MLflow."""

import base64
import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from meshrun.cache_files import read_cached_json
from meshrun.errors import InputError
from meshrun.files import read_json
from meshrun.formats.document import FORMAT
from meshrun.formats.events import Compiled, EpochEnded, Evaluated, Measured, StepEnded, Trained
from meshrun.formats.prepared import PreparedData
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import CAUSAL_LM
from meshrun.formats.zipped import read_npz

_POINTS, _MISTAKES, _CONFUSIONS, _THUMBNAIL, _SAMPLES = 100, 8, 5, 96, 6


def read_digest(folder: RunFolder) -> dict[str, Any]:
    """One that is missing or damaged is made again, without thumbnails."""
    return read_cached_json(folder.digest, FORMAT) or make_digest(folder)


def make_digest(
    folder: RunFolder, data: PreparedData | None = None, evaluated: Evaluated | None = None
) -> dict[str, Any]:
    """Mistakes have thumbnails only with `data`. `evaluated` is an event not yet in the log."""
    typed, trained = folder.read_record(), folder.events.last(Trained)
    record, task = typed.to_json(), typed.text
    figures: dict[str, Any] = {}
    total = trained.steps if trained else 1
    points = min(_POINTS, total)
    sums = [[0.0] * 5 for _ in range(points)]  # of a count, then step, seconds, loss and accuracy
    epochs, began, last = [], 0.0, 0.0
    for event, _ in folder.events.since(0):
        if isinstance(event, StepEnded) and event.loss is not None:
            last, point = event.time, min(points - 1, (event.step - 1) * points // total)
            terms = (1, event.step, last - began, event.loss, event.scores["accuracy"])
            sums[point] = [a + b for a, b in zip(sums[point], terms, strict=True)]
        elif isinstance(event, EpochEnded):
            epochs.append([event.time - began, event.scores["validation_accuracy"], event.epoch])
            epochs[-1] += [event.scores["validation_loss"], event.step] if task else []
        elif isinstance(event, Compiled | Trained | Measured | Evaluated):
            figures |= event.to_json()
            if isinstance(event, Compiled):  # the time for which a run was stopped does not count
                began, last = began + event.time - last, event.time
    figures |= evaluated.to_json() if evaluated else {}
    if "test_accuracy" not in figures:
        raise InputError(f"{folder.path} has not been trained and evaluated to the end.")
    if task and task.is_language_model:
        examples = _of_language_model(folder, task.objective)
    else:
        examples = _of_classifier(folder, None if task else data)
    if task:
        samples = _listed(folder, "samples", "samples")
        examples["samples"] = samples[:: math.ceil(len(samples) / _SAMPLES)]
    kept = ("splits", "fingerprint", "recipe", *["kind"] * bool(task))
    return {
        "version": FORMAT,
        "record": record | {"data": {key: record["data"].get(key) for key in kept}},
        "plan": folder.read_plan().to_json(),
        "figures": {k: v for k, v in figures.items() if isinstance(v, int | float) and k != "time"},
        "curve": [[round(term / count, 5) for term in terms] for count, *terms in sums if count],
        # Of each validation: seconds since compiling, accuracy, epoch; for text, loss and step.
        "epochs": epochs,
        **examples,
    }


def _listed(folder: RunFolder, name: str, key: str) -> list[dict[str, Any]]:
    path = folder.path / f"{name}.json"
    if not isinstance(found := read_json(path, FORMAT).get(key), list):
        raise InputError(f"{path} is damaged: it has no {key}.")
    return found


def _of_language_model(folder: RunFolder, objective: str) -> dict[str, Any]:
    rows = read_npz(folder.predictions)
    return {
        "loss_margin": _margin(rows["loss"].astype(np.float64), rows["targets"]),
        "highest_losses": _listed(folder, "highest_losses", "rows")[:_MISTAKES],
        "generated": _listed(folder, "generated", "generated") if objective == CAUSAL_LM else [],
    }


def _margin(sums: NDArray[Any], targets: NDArray[Any]) -> float | None:
    """Half of the loss's 95% interval. Rows are the unit, as a row's tokens are not independent."""
    if (count := np.count_nonzero(targets)) < 2:
        return None
    residuals = sums - targets * (sums.sum() / targets.sum())
    return float(1.96 * np.sqrt((residuals**2).sum() * count / (count - 1)) / targets.sum())


def _of_classifier(folder: RunFolder, images: PreparedData | None) -> dict[str, Any]:
    cells = _listed(folder, "confusion_matrix", "cells")
    confusions = [cell for cell in cells if cell["actual"] != cell["predicted"]]
    mistakes = _listed(folder, "mistakes", "mistakes")[:_MISTAKES]
    if images:
        for mistake in mistakes:
            mistake["picture"] = _thumbnail(images.split("test").images[mistake["index"]])
    return {
        "wrong": sum(cell["count"] for cell in confusions),
        "confusions": sorted(confusions, key=lambda cell: -cell["count"])[:_CONFUSIONS],
        "mistakes": mistakes,
    }


def _thumbnail(pixels: NDArray[np.uint8]) -> str:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(stream := io.BytesIO(), "JPEG", quality=90)
    return base64.b64encode(stream.getvalue()).decode()
