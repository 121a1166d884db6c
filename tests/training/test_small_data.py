"""Frozen features, class weights, early stopping and the best epoch."""

import itertools
import sys

import keras
import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

import meshrun
from meshrun.models import own
from meshrun.training.batches import Epoch
from meshrun.training.validation import BestValidation
from tests.photos import DAMAGE, album, write
from tests.training.in_process import train_here
from tests.workspaces import events

PARAMS = """\
datasets:
  own: {source: folder, path: photos, image_size: 8, validation: 0.3}
experiments:
  e:
    dataset: own
    model: {name: "small:build"}
    devices: 2
    batch_size: 8
    epochs: 2
    optimizer: {name: sgd, learning_rate: 0.1}
"""
MODEL = b"""\
import keras
from keras import layers

def build(shape, classes, freeze=False):
    pixels = keras.Input(shape)
    x = layers.Conv2D(4, 3, trainable=False)(layers.Rescaling(1 / 255)(pixels))
    x = x + layers.BatchNormalization(trainable=False)(x)
    return keras.Model(pixels, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, mesh_of_eight):
    root = tmp_path_factory.mktemp("small")
    write(root, {"params.yaml": PARAMS.encode(), "small.py": MODEL})
    write(root / "photos", album(range(50), ["many"]) | album(range(12), ["few"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own, "folder", root)
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "dont_write_bytecode", True)
        yield meshrun.Workspace(root)


@pytest.fixture(scope="module")
def train(workspace):
    numbers = itertools.count()

    def train(*overrides):
        job = meshrun.load("e", overrides, workspace)
        data, folder = meshrun.prepare(job.dataset), workspace.root / str(next(numbers))
        return data, train_here(job, data, folder, features=workspace.state("features"))

    return train


def losses(folder):
    return [event["loss"] for event in events(folder, "step")]


def test_a_head_on_cached_features_learns_what_the_whole_model_does(workspace, train):
    (data, whole), (_, head) = train(), train("model.freeze=true")
    assert not events(whole, "extracted")
    assert losses(head) == pytest.approx(losses(whole), rel=1e-5)
    saved = [keras.saving.load_model(run / "model.keras").get_weights() for run in (whole, head)]
    for expected, found in zip(*saved, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)

    def computed(folder):
        return events(folder, "extracted")[0]["features_computed"]

    assert computed(head) == 62 - data.manifest["splits"]["test"]
    write(workspace.root / "photos", album(range(60, 65), ["few"]))
    more, again = train("model.freeze=true", "optimizer.learning_rate=0.01", "devices=1")
    assert computed(again) == 67 - more.manifest["splits"]["test"] - computed(head) > 0
    (values,) = workspace.state("features").glob("*/values")
    DAMAGE["overwritten"](values)
    mended = train("model.freeze=true", "optimizer.learning_rate=0.01", "devices=1")[1]
    assert 0 < computed(mended) < computed(head)
    assert losses(mended) == pytest.approx(losses(again), rel=1e-5)
    assert computed(train("model.freeze=true", "seed=1")[1]) > 50  # its trunk has other weights


def test_balanced_weights_are_scikit_learns_in_the_training_and_validation_loss(train):
    data, folder = train("class_weight=balanced", "optimizer.learning_rate=0", "stop_at_step=1")
    model, examples = keras.saving.load_model(folder / "model.keras"), data.split("train")
    weights = compute_class_weight("balanced", classes=np.arange(2), y=examples.labels)

    def weighted(images, labels):
        return -np.log(np.asarray(model(images))[np.arange(len(labels)), labels]) * weights[labels]

    images, labels, _ = Epoch(data.fields("train"), 8, seed=0, number=1).batch(1).values()
    assert losses(folder) == pytest.approx([weighted(images, labels).mean()], rel=1e-5)
    images, labels = data.split("validation")
    expected = weighted(images, labels).sum() / weights[labels].sum()
    assert events(folder, "epoch")[0]["validation_loss"] == pytest.approx(expected, rel=1e-5)


def test_training_stops_early_and_the_saved_model_is_the_best_epochs(train):
    """With this rate and smoothing, the validation loss jumps about."""
    settings = ("optimizer.learning_rate=8", "label_smoothing=0.3", "epochs=40")
    _, folder = train(*settings, "early_stopping=3")
    epochs, (trained,) = events(folder, "epoch"), events(folder, "trained")
    best = min(epochs, key=lambda epoch: epoch["validation_loss"])
    assert trained["kept_epoch"] == best["epoch"] == len(epochs) - 3 < 37
    assert trained["validation_accuracy"] == best["validation_accuracy"]
    assert trained["steps"] == epochs[-1]["step"]
    _, shorter = train(*settings, f"stop_at_step={best['step']}")
    assert events(shorter, "trained")[0]["weights_sha256"] == trained["weights_sha256"]


def test_between_equal_accuracies_the_loss_decides():
    best = BestValidation("validation_accuracy", None)
    for number, (accuracy, loss) in enumerate([(0.8, 0.1), (0.9, 0.5), (0.9, 0.4), (0.9, 0.45)], 1):
        best.improved(number, {"validation_accuracy": accuracy, "validation_loss": loss})
    assert (best.number, best.should_stop(99)) == (3, False)
