"""The loop itself, in this process, on virtual devices."""

import functools

import keras
import numpy as np
import pytest

import meshrun
from meshrun.engines.jax import JaxEngine
from meshrun.models.keras import building
from meshrun.models.keras.initial import initial_value
from meshrun.training.batches import Epoch
from tests.training.in_process import train_here
from tests.workspaces import PARAMS, events

TWO_D = (
    "devices=8",
    "mesh={data: -1, model: 4}",
    "batch_axes=[data, model]",
    "sharding=[{match: large_k/kernel, spec: [null, null, null, model]}]",
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, mesh_of_eight):
    root = tmp_path_factory.mktemp("loop")
    (root / "params.yaml").write_text(PARAMS)
    return meshrun.Workspace(root)


@pytest.fixture(scope="module")
def data(workspace):
    return meshrun.prepare(meshrun.load_dataset("shapes", workspace))


@pytest.fixture(scope="module")
def train(workspace, data, tmp_path_factory):
    @functools.cache
    def train(*overrides, engine=JaxEngine):
        job = meshrun.load("tiny", ["epochs=3", *overrides], workspace)
        return train_here(job, data, tmp_path_factory.mktemp("run"), engine)

    return train


def losses(folder):
    return [event["loss"] for event in events(folder, "step")]


def test_accumulation_gives_the_whole_batchs_steps(train):
    """With dropout and momentum on, and no BatchNorm."""
    model = "model={name: pooled_cnn, padding: same}"
    whole, parts = train(model, "devices=1"), train(model, "devices=2", "accumulate=3")
    assert losses(parts) == pytest.approx(losses(whole), rel=1e-5)
    ends = [events(folder, "epoch")[-1] for folder in (whole, parts)]
    for name in ("step", "train_accuracy", "validation_loss"):
        assert ends[1][name] == pytest.approx(ends[0][name], rel=1e-5)


def test_under_accumulation_batch_norm_sees_one_microbatch_at_a_time(train):
    """Without learning, a step of two microbatches is two steps of half the batch."""
    still = "devices=1", "optimizer.learning_rate=0", "model.dropout=0", "epochs=1"
    parts = train(*still, "accumulate=2")
    halves = train(*still, "batch_size=12", "stop_at_step=14")
    assert losses(parts) == pytest.approx(np.reshape(losses(halves), (7, 2)).mean(1), rel=1e-6)
    ours, theirs = (events(each, "epoch")[0]["validation_loss"] for each in (parts, halves))
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    "placement",
    [TWO_D, pytest.param(("devices=4", "sharding=fsdp", "rewrites=false"), marks=pytest.mark.full)],
)
def test_devices_and_sharding_do_not_change_the_answer(train, placement):
    """With dropout and BatchNorm on."""
    one, many = train("devices=1"), train(*placement)
    assert len(losses(many)) == 21
    assert losses(many)[0] == pytest.approx(losses(one)[0], rel=1e-5)
    assert losses(many) == pytest.approx(losses(one), rel=2e-3)
    assert losses(one)[-1] < losses(one)[0] / 2


def test_the_loop_takes_the_steps_that_keras_fit_takes(train, data):
    folder = train("devices=2", "model.dropout=0", "stop_at_step=5")
    model = building.build({"name": "sharded_cnn", "dropout": 0}, data.image_shape, 3)
    for variable in model.weights:
        variable.assign(initial_value(variable, 0))
    model.compile(
        keras.optimizers.SGD(0.01, momentum=0.9), keras.losses.SparseCategoricalCrossentropy(True)
    )
    epoch = Epoch(data.fields("train"), 24, seed=0, number=1)
    expected = []
    for step in range(1, 6):
        model.reset_metrics()
        batch = epoch.batch(step)
        expected.append(model.train_on_batch(batch["images"], batch["labels"]))
    assert losses(folder) == pytest.approx(expected, rel=1e-4)
    saved = keras.saving.load_model(folder / "model.keras")
    for ours, theirs in zip(saved.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_validation_counts_each_example_once_though_the_batch_is_padded(train, data):
    folder = train(*TWO_D)
    images, labels = data.split("validation")
    probabilities = np.asarray(keras.saving.load_model(folder / "model.keras")(images))
    last = events(folder, "epoch")[-1]
    assert last["validation_examples"] == len(labels) == 20
    assert last["validation_accuracy"] == (probabilities.argmax(1) == labels).mean()
    expected = -np.log(probabilities[np.arange(20), labels]).mean()
    assert last["validation_loss"] == pytest.approx(expected, rel=1e-4)


def test_arrays_that_land_elsewhere_than_planned_stop_the_run(train):
    class Replicating(JaxEngine):
        def place(self, value, spec):
            return super().place(value, [])

    with pytest.raises(meshrun.MeshrunError, match=r"large_k/kernel.*6x6x24x32.*6x6x24x8"):
        train(*TWO_D, engine=Replicating)


def test_examples_that_land_on_the_wrong_device_stop_the_run(train):
    class Reversing(JaxEngine):
        def feed(self, value, spec):
            return super().feed(value[::-1] if value.ndim == 1 else value, spec)

    with pytest.raises(meshrun.MeshrunError, match="cpu:0 holds other labels"):
        train("devices=2", engine=Reversing)


def test_weights_that_are_not_finite_are_never_saved_though_the_loss_is_finite(train):
    class Hiding(JaxEngine):
        def fetch(self, array):
            value = super().fetch(array)
            return np.nan_to_num(value, posinf=0, neginf=0) if value.ndim < 3 else value

    with pytest.raises(meshrun.MeshrunError, match="conv_1/kernel became NaN"):
        train("devices=2", "optimizer.learning_rate=1e30", "epochs=1", engine=Hiding)
