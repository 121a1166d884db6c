"""The baseline: `keras_fit.py DATA BATCH STEPS` times Keras `fit`, with its defaults."""

import json
import sys
import time
from pathlib import Path

import keras
import numpy as np

from meshrun.data.prepared import PreparedData
from meshrun.models.small_cnns import sharded_cnn


def main(data: Path, batch: int, steps: int) -> None:
    images, labels = (
        np.resize(x, (batch * steps, *x.shape[1:])) for x in PreparedData.open(data).split("train")
    )
    images = images.astype("float32")
    model = sharded_cnn(images.shape[1:], 10)
    model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(images[: 2 * batch], labels[: 2 * batch], batch, verbose=0)  # compiles
    started = time.perf_counter()
    model.fit(images, labels, batch, verbose=0)
    print(json.dumps({"images_per_second": len(images) / (time.perf_counter() - started)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
