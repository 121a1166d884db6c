"""Models as Keras's guides write them, LoRA and `freeze`, from the loop to the saved file."""

import itertools
import sys
from functools import partial

import keras
import numpy as np
import pytest

import meshrun
from meshrun.engines.jax import JaxEngine
from meshrun.formats import checkpoints
from meshrun.formats.run_folder import RunFolder
from meshrun.models import own
from meshrun.models.keras import building, factory
from meshrun.models.keras.initial import initial_value
from meshrun.training.components import RunData, uncut_model
from meshrun.training.evaluation import evaluate
from meshrun.training.heartbeat import Heartbeat
from meshrun.training.saved_check import Kept, SavedModelCheck
from tests.guide_models import AUGMENT, MODELS, PARAMS
from tests.photos import album, write
from tests.training.in_process import train_here
from tests.workspaces import events

pytestmark = pytest.mark.heavy
LORA = "model.lora={rank: 2, alpha: 6, match: 'second|last'}"


@pytest.fixture(scope="module")
def train(tmp_path_factory, mesh_of_eight):
    root, numbers = tmp_path_factory.mktemp("guides"), itertools.count()
    write(root, {"params.yaml": PARAMS.encode(), "guide.py": MODELS.encode()})
    write(root / "photos", album(range(30)))
    workspace, runs = meshrun.Workspace(root), tmp_path_factory.mktemp("runs")

    def train(name, *overrides, cache=True, checkpoint=None):
        """Trains, and checks the saved model."""
        job = meshrun.load("e", [f"model.name={name}", *overrides], workspace)
        data, features = meshrun.prepare(job.dataset), cache and workspace.state("features")
        path = runs / str(next(numbers))
        folder = RunFolder(train_here(job, data, path, features=features, checkpoint=checkpoint))
        record, plan = folder.read_record(), folder.read_plan()
        engine, outputs = JaxEngine(plan), events(path, "epoch")[-1]["first_outputs"]
        rebuild = partial(uncut_model, engine, plan, record, data, None)
        trained = Kept(data.fields("validation"), np.array(outputs), rebuild, False)
        shared = engine, plan, folder, RunData(record, data).objective()
        check = SavedModelCheck(*shared, record.settings, trained)
        with pytest.MonkeyPatch.context() as patch:  # loading imports every module in the folder
            patch.setattr(own, "import_all", list)
            assert "warnings" not in evaluate(*shared, data.fields("test"), Heartbeat(), check)
        return folder

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own, "folder", root)
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "dont_write_bytecode", True)
        yield train
    sys.modules.pop("guide", None)


def losses(folder):
    found = [event["loss"] for event in events(folder.path, "step")]
    assert len(found) > 3
    return found


def last_checkpoint(folder):
    return checkpoints.Checkpoint(checkpoints.newest_first(folder.checkpoints)[0])


def changed(folder):
    """The saved model's weights that are not their initial values, and by how much."""
    first = building.build(folder.read_record().settings.model, (12, 12, 3), 2).weights
    pairs = zip(first, building.load(folder.model)[1], strict=True)
    moves = {variable.path: value - initial_value(variable, 0) for variable, value in pairs}
    return {path.removeprefix("plain/"): move for path, move in moves.items() if move.any()}


def with_slots(folder):
    saved, planned = last_checkpoint(folder), folder.read_plan().variables
    found = {v.path for v in planned if f"slots/{v.path}/0" in saved}
    assert found == {v.path for v in planned if v.trainable}
    return {path.removeprefix("plain/") for path in found}


def test_a_final_softmax_changes_neither_the_training_nor_the_saved_answers(train):
    logits, softmax = train("guide:plain"), train("guide:plain", "model.activation=softmax")
    assert losses(softmax) == losses(logits)
    images = np.random.default_rng(0).uniform(0, 255, (4, 12, 12, 3))
    outputs = []
    for model, values in map(building.load, (logits.model, softmax.model)):
        with keras.StatelessScope(zip(model.weights, values, strict=True), False, False):
            outputs.append(model(images))
    np.testing.assert_allclose(*outputs, atol=1e-6)


@pytest.mark.full
def test_random_layers_give_one_answer_on_any_mesh(train):
    run = partial(train, "guide:augmented", "model.more=true", AUGMENT)
    alone = losses(run("devices=1"))
    split = run("devices=4", "sharding=fsdp", "accumulate=2")
    assert losses(split) == pytest.approx(alone, rel=1e-4)


def test_freezing_by_a_pattern_keeps_those_weights_and_gives_them_no_optimizer_state(train):
    folder = train("guide:plain", "model.freeze=first|norm|last/bias")
    expected = {"second/kernel", "second/bias", "last/kernel"}
    assert with_slots(folder) == set(changed(folder)) == expected
    assert events(folder.path, "extracted")


def test_lora_trains_adapters_alone_and_saves_them_merged(train):
    folder = train("guide:plain", LORA)
    kernels, saved = {"second/kernel", "last/kernel"}, last_checkpoint(folder)
    assert with_slots(folder) == {f"{path}.lora_{part}" for path in kernels for part in "AB"}
    moves = changed(folder)
    assert moves.keys() == kernels
    for path, move in moves.items():
        a, b = (np.asarray(saved[f"weights/plain/{path}.lora_{part}"]) for part in "AB")
        np.testing.assert_allclose(move, 3 * (b @ a).T.reshape(move.shape), atol=1e-6)


@pytest.mark.full
def test_lora_gives_one_answer_sharded_cached_and_resumed(train):
    run = partial(train, "guide:plain", LORA, "model.freeze=true")
    expected = losses(run("devices=1", cache=False))
    rules = "[{match: second/kernel, spec: [null, null, null, model]}, "
    rules += "{match: second.*lora_B, spec: [model, null]}]"
    sharded = run("devices=4", "mesh={data: 2, model: 2}", f"sharding={rules}")
    assert losses(sharded) == pytest.approx(expected, rel=1e-4)
    assert events(sharded.path, "extracted")
    assert sum(v.shard_shape != v.shape for v in sharded.read_plan().variables) == 2
    resumed = run("sharding=fsdp", checkpoint=last_checkpoint(run("stop_at_step=2")))
    assert losses(resumed) == pytest.approx(expected[2:], rel=1e-4)


@pytest.mark.full
def test_lora_adapts_a_built_in_model_and_a_base_that_its_builder_froze(train):
    built_in = train("sharded_cnn", "model.lora={rank: 2, match: hidden|large_k}")
    assert changed(built_in).keys() == {"hidden/kernel", "large_k/kernel"}
    base = train("guide:small_base", "model.freeze=true", "model.lora={rank: 1, match: conv}")
    assert changed(base).keys() == {"base/conv/kernel", "last/kernel", "last/bias"}


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_frozen_base_is_cached_unless_it_draws(train, training):
    run = partial(train, "guide:small_base", f"model.training={training}")
    cached = run("model.freeze=true")
    assert bool(events(cached.path, "extracted")) != training
    assert losses(cached) == pytest.approx(losses(run()), rel=1e-4)


FAMILIES = {
    "ConvNeXtTiny": "convnext",
    "DenseNet121": "densenet",
    "EfficientNetB0": "efficientnet",
    "EfficientNetV2B0": "efficientnet_v2",
    "InceptionResNetV2": "inception_resnet_v2",
    "InceptionV3": "inception_v3",
    "MobileNet": "mobilenet",
    "MobileNetV2": "mobilenet_v2",
    "MobileNetV3Small": "mobilenet_v3",
    "NASNetMobile": "nasnet",
    "ResNet50": "resnet",
    "ResNet50V2": "resnet_v2",
    "VGG16": "vgg16",
    "Xception": "xception",
}


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_of_applications_is_accepted_whole_and_as_a_base(train, family):
    def trainable(**model):
        variables = factory.describe(model | {"family": family}, (96, 96, 3), 5)["variables"]
        return [each["path"] for each in variables if each["trainable"]]

    assert len(trainable(name="guide:whole")) > 30
    assert trainable(name="guide:transfer", module=FAMILIES[family]) == ["last/kernel", "last/bias"]


@pytest.mark.full
def test_a_base_keeps_the_weights_of_its_file(train, tmp_path):
    donor = keras.applications.EfficientNetB0(False, None, input_shape=(32, 32, 3))
    random = np.random.default_rng(0)
    donor.set_weights([w + random.uniform(0, 0.01, w.shape) for w in donor.get_weights()])
    donor.save_weights(file := tmp_path / "base.weights.h5")
    model = f"name: 'guide:transfer', family: EfficientNetB0, module: efficientnet, weights: {file}"
    folder = train("x:y", f"model={{{model}, freeze: true}}", "dataset=larger")
    assert events(folder.path, "extracted")
    for saved, given in zip(building.load(folder.model)[1][:-2], donor.get_weights(), strict=True):
        assert (saved == given).all()
