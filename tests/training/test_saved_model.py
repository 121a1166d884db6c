"""The figures of a run are those of the model that it saves."""

import itertools
import sys
from functools import partial

import keras
import numpy as np
import pytest

import meshrun
from meshrun.engines.jax import JaxEngine
from meshrun.formats.run_folder import RunFolder
from meshrun.models import own
from meshrun.objectives.classification import Classification, order_warnings
from meshrun.training.batches import Epoch
from meshrun.training.components import RunData, uncut_model
from meshrun.training.evaluation import evaluate
from meshrun.training.heartbeat import Heartbeat
from meshrun.training.saved_check import Kept, SavedModelCheck
from tests.odd_models import MODELS, PARAMS
from tests.photos import album, write
from tests.training.in_process import train_here
from tests.workspaces import events


@pytest.fixture(scope="module")
def train(tmp_path_factory, mesh_of_eight):
    root, numbers = tmp_path_factory.mktemp("saved"), itertools.count()
    write(root, {"params.yaml": PARAMS.encode(), "odd.py": MODELS.encode()})
    write(root / "photos", album(range(30)))
    workspace = meshrun.Workspace(root)

    def train(builder, *overrides):
        job = meshrun.load("e", [f"model.name=odd:{builder}", *overrides], workspace)
        data, path = meshrun.prepare(job.dataset), root / str(next(numbers))
        return data, RunFolder(train_here(job, data, path, features=workspace.state("features")))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own, "folder", root)
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "dont_write_bytecode", True)
        yield train
    sys.modules.pop("odd", None)


def checked(data, folder, change=lambda outputs: outputs):
    settings, plan = folder.read_record().settings, folder.read_plan()
    engine, outputs = JaxEngine(plan), events(folder.path, "epoch")[-1]["first_outputs"]
    rebuild = partial(uncut_model, engine, plan, folder.read_record(), data, None)
    trained = Kept(data.fields("validation"), change(np.array(outputs)), rebuild, False)
    shared = engine, plan, folder, RunData(folder.read_record(), data).objective()
    check = SavedModelCheck(*shared, settings, trained)
    return evaluate(*shared, data.fields("test"), Heartbeat(), check)


def loss_in_plain_keras(data, folder):
    model = keras.saving.load_model(folder.model, own.custom_objects())
    images, labels = map(np.asarray, data.split("validation"))
    return -np.log(np.asarray(model(images))[np.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize("freeze", ["false", "true"])
def test_state_that_layers_derive_from_their_weights_is_that_of_the_saved_model(train, freeze):
    data, folder = train("derived", f"model.freeze={freeze}")
    (trained,) = events(folder.path, "trained")
    assert trained["validation_loss"] == pytest.approx(loss_in_plain_keras(data, folder), rel=1e-4)
    assert "warnings" not in checked(data, folder)


def test_a_saved_model_that_differs_is_an_error_that_names_the_first_layer(train):
    with pytest.raises(
        meshrun.InputError, match=r"first layer that differs is sequential/forgetful\."
    ):
        checked(*train("forgetful"))


def test_a_difference_that_no_layer_explains_is_a_warning_or_if_large_an_error(train):
    run = train("derived")
    (warning,) = checked(*run, lambda outputs: outputs + np.array([0.02, 0]))["warnings"]
    assert "no layer differs" in warning
    with pytest.raises(meshrun.InputError, match="differs between processes"):
        checked(*run, lambda outputs: outputs + np.array([50, 0]))


@pytest.mark.parametrize("scale", [0.01, 1, 100, 1e4])
def test_logits_are_no_distance_from_their_softmax_however_sure_and_however_many(scale):
    logits = np.random.default_rng(0).normal(0, scale, (8, 40)).astype("float32")
    saved, distance = np.asarray(keras.ops.softmax(logits)), Classification([]).distance
    assert distance(logits[:, :16], saved[:, :16]) < 1e-5
    assert distance(logits[::-1, :16], saved[:, :16]) > 0.01


def test_statistics_behind_a_frozen_trunk_start_as_those_of_the_first_batch(train):
    data, folder = train("normalised", "model.freeze=true", "stop_at_step=1")
    model = keras.saving.load_model(folder.model)
    norm = model.get_layer("norm")
    images = Epoch(data.fields("train"), 8, seed=0, number=1).batch(1)["images"]
    features = np.asarray(keras.Model(model.inputs[0], norm.input)(images))
    np.testing.assert_allclose(norm.moving_mean, features.mean(axis=0), rtol=1e-3)
    np.testing.assert_allclose(norm.moving_variance, features.var(axis=0), rtol=1e-3)
    assert "warnings" not in events(folder.path, "trained")[0]


def test_running_statistics_that_have_not_settled_get_a_warning(train):
    (warning,) = events(train("normalised")[1].path, "trained")[0]["warnings"]
    assert "running statistics of the layer sequential/norm are still far" in warning
    settled = train("normalised", "model.momentum=0.1")[1]
    assert "warnings" not in events(settled.path, "trained")[0]


def test_numbers_that_text_orders_otherwise_get_a_warning():
    assert "ordered as text: 1, 10, 2." in order_warnings(["1", "10", "2"])[0]
    assert order_warnings(["0", "1", "2"]) == order_warnings(["10", "2", "cat"]) == []
