"""digest.json: all that a report shows of a run, small enough to keep in MLflow."""

import base64
import io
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

_POINTS, _MISTAKES, _CONFUSIONS, _THUMBNAIL = 100, 8, 5, 96


def read_digest(folder: RunFolder) -> dict[str, Any]:
    """One that is missing or damaged is made again, without thumbnails."""
    return read_cached_json(folder.digest, FORMAT) or make_digest(folder)


def make_digest(
    folder: RunFolder, data: PreparedData | None = None, evaluated: Evaluated | None = None
) -> dict[str, Any]:
    """Mistakes have thumbnails only with `data`. `evaluated` is an event not yet in the log."""
    record, trained = folder.read_record().to_json(), folder.events.last(Trained)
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
        elif isinstance(event, Compiled | Trained | Measured | Evaluated):
            figures |= event.to_json()
            if isinstance(event, Compiled):  # the time for which a run was stopped does not count
                began, last = began + event.time - last, event.time
    figures |= evaluated.to_json() if evaluated else {}
    if "test_accuracy" not in figures:
        raise InputError(f"{folder.path} has not been trained and evaluated to the end.")
    cells = read_json(folder.path / "confusion_matrix.json", FORMAT)["cells"]
    confusions = [cell for cell in cells if cell["actual"] != cell["predicted"]]
    mistakes = read_json(folder.path / "mistakes.json", FORMAT)["mistakes"][:_MISTAKES]
    if data:
        for mistake in mistakes:
            mistake["picture"] = _thumbnail(data.split("test").images[mistake["index"]])
    return {
        "version": FORMAT,
        "record": record
        | {"data": {k: record["data"][k] for k in ("splits", "fingerprint", "recipe")}},
        "plan": folder.read_plan().to_json(),
        "figures": {k: v for k, v in figures.items() if isinstance(v, int | float) and k != "time"},
        "curve": [[round(term / count, 5) for term in terms] for count, *terms in sums if count],
        "epochs": epochs,  # of each validation: seconds since compiling, accuracy, epoch
        "wrong": sum(cell["count"] for cell in confusions),
        "confusions": sorted(confusions, key=lambda cell: -cell["count"])[:_CONFUSIONS],
        "mistakes": mistakes,
    }


def _thumbnail(pixels: NDArray[np.uint8]) -> str:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(stream := io.BytesIO(), "JPEG", quality=90)
    return base64.b64encode(stream.getvalue()).decode()
