"""Going on from a trained model."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import meshrun
from meshrun.exports.weights import state_dict
from meshrun.formats.checkpoints import Checkpoint, newest_first
from meshrun.models.torch.graph.stored import ModuleFile
from tests import modules
from tests.photos import album, write
from tests.workspaces import PETS, events, read

pytestmark = pytest.mark.heavy
PARAMS = """\
repro: [second]
datasets:
  pets: {source: folder, path: pets, image_size: 8}
  birds: {source: folder, path: birds, image_size: 8}
experiments:
  first: &first
    dataset: pets
    model: {name: "own:build"}
    devices: 1
    batch_size: 8
    steps: 6
    optimizer: {name: sgd, learning_rate: 0.05}
  second: {<<: *first, init_from: "best:first"}
"""
# Keras gives a Sequential's variables other paths once it is loaded.
IN_KERAS = """\
import keras
from keras import layers

def build(shape, classes, width=4):
    stack = [layers.Rescaling(1 / 255), layers.Conv2D(width, 3), layers.BatchNormalization()]
    return keras.Sequential([keras.Input(shape), *stack, layers.Flatten(), layers.Dense(classes)])
"""
STILL = "--set=optimizer.learning_rate=0"


def workspace(new_workspace, code):
    shell = new_workspace(PARAMS)
    (shell.root / "own.py").write_text(code)
    write(shell.root / "pets", album(range(20)))
    write(shell.root / "birds", album(range(20), ["crow", "wren"]))
    return shell, shell.json("train", "first")


@pytest.fixture(scope="module")
def in_keras(new_workspace):
    return workspace(new_workspace, IN_KERAS)


@pytest.fixture(scope="module")
def in_pytorch(new_workspace):
    return workspace(new_workspace, modules.MODULE)


def weights(result):
    """The trainable ones and the frozen ones, at the end."""
    folder = Path(result["run_dir"])
    last = Checkpoint(newest_first(folder / "checkpoints")[0])
    paths = [each["path"] for each in read(folder / "plan.json")["variables"]]
    return {
        path: np.asarray(last[f"weights/{path}"])
        for path in paths
        if f"weights/{path}" in last and not re.search("moving_|running_|num_batches", path)
    }


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        ("in_keras", "jax"),
        ("in_pytorch", "torch"),
        pytest.param("in_keras", "torch_xla", marks=pytest.mark.full),
        pytest.param("in_pytorch", "tensorflow", marks=pytest.mark.full),
    ],
)
def test_with_as_many_other_classes_all_but_the_head_is_taken(request, kind, engine):
    shell, first = request.getfixturevalue(kind)
    sets = [f"--set=init_from={first['mlflow_run_id'][:9]}", f"--set=engine={engine}", STILL]
    done = shell.run("meshrun", "train", "second", *sets, "--set=dataset=birds", "--out", engine)
    second = read(shell.root / engine / "result.json")
    before, after = weights(first), weights(second)
    head = [path for path in before if re.search("dense|head", path)]
    assert len(head) == 2
    assert [path for path in before if not np.array_equal(before[path], after[path])] == head
    assert f"Starting afresh, since the classes differ: {', '.join(head)}" in done.stderr
    assert f"Taken: {next(iter(before))}" in done.stderr
    run = shell.mlflow_run(engine).data
    assert run.tags["init_from.run_id"] == run.params["init_from"] == first["mlflow_run_id"]


@pytest.mark.parametrize("kind", ["in_keras", pytest.param("in_pytorch", marks=pytest.mark.full)])
def test_a_frozen_model_is_its_origin_and_resumes_when_that_is_gone(request, kind):
    shell, first = request.getfixturevalue(kind)
    shutil.copytree(first["run_dir"], shell.root / "copy", ignore=shutil.ignore_patterns("mlflow*"))
    sets = ["--set=init_from=copy", "--set=model.freeze=true", STILL, "--out=frozen"]
    shell.json("train", "second", *sets, "--set=stop_at_step=2")
    shutil.rmtree(shell.root / "copy")
    shutil.rmtree(shell.root / ".meshrun/weights")
    result = shell.json("train", "second", *sets, "--resume")
    assert result["steps"] == 6
    if kind == "in_keras":
        assert result["weights_sha256"] == first["weights_sha256"]
        return
    folders = [Path(each["run_dir"], "model.npz") for each in (result, first)]
    np.testing.assert_equal(*(state_dict(ModuleFile(file)) for file in folders))


def test_nothing_in_common_is_an_error_and_leaves_no_run(in_keras):
    shell, _ = in_keras
    before = sorted((shell.root / "runs").iterdir())
    done = shell.run("meshrun", "train", "second", "--set=model={name: sharded_cnn}", status=2)
    assert "init_from: this model has no layer in common with first-" in done.stderr
    done = shell.run("meshrun", "train", "second", "--set=init_from=000e123", status=2)
    assert "init_from: '000e123' is no run folder" in done.stderr
    assert sorted((shell.root / "runs").iterdir()) == before


@pytest.mark.full
def test_every_variant_starts_from_what_latest_was_and_a_model_uri_needs_no_folder(new_workspace):
    shell, first = workspace(new_workspace, IN_KERAS)
    home, settings = meshrun.Workspace(shell.root), {"init_from": "latest"}
    compared = meshrun.compare("second", {"seed": [1, 2]}, overrides=settings, workspace=home)
    origins = [read(f"{v['result']['run_dir']}/run.json")["origin"] for v in compared["variants"]]
    assert [each["mlflow_run_id"] for each in origins] == [first["mlflow_run_id"]] * 2

    before = weights(first)
    shutil.rmtree(first["run_dir"])
    shutil.rmtree(shell.root / ".meshrun/weights")
    uri = f"--set=init_from=runs:/{first['mlflow_run_id']}/model"
    np.testing.assert_equal(weights(shell.json("train", "second", uri, STILL)), before)


@pytest.mark.full
def test_dvc_trains_again_when_the_origin_changes_and_only_then(new_workspace):
    shell, _ = workspace(new_workspace, IN_KERAS)

    def trains():
        return "Running stage 'train@second'" in shell.run("dvc", "repro").stdout

    assert [trains(), trains()] == [True, False]
    better = shell.json("train", "first", "--set=steps=60", "--set=optimizer.learning_rate=0.01")
    assert [trains(), trains()] == [True, False]
    origin = read(shell.root / "outputs/second/run/run.json")["origin"]
    assert origin["mlflow_run_id"] == better["mlflow_run_id"]


@pytest.mark.full
def test_one_repro_trains_both_in_order_and_refuses_a_stages_own_run(new_workspace):
    params = PARAMS.replace("[second]", "[first, second]").replace(
        "best:first", "outputs/first/run"
    )
    shell = new_workspace(params.replace("<<: *first,", "<<: *first, steps: 3,"))
    (shell.root / "own.py").write_text(IN_KERAS)
    write(shell.root / "pets", album(range(20)))

    def trained():
        return re.findall("Running stage 'train@(.*)'", shell.run("dvc", "repro").stdout)

    assert [trained(), trained()] == [["first", "second"], []]
    shell.edit("steps: 6", "steps: 7")
    assert [trained(), trained()] == [["first", "second"], []]
    first, second = (read(shell.root / f"outputs/{x}/run/run.json") for x in ("first", "second"))
    assert second["origin"]["name"] == first["name"]
    shell.edit("outputs/first/run", "latest")
    assert (
        "this stage's own run" in shell.run("meshrun", "stage", "watch", "second", status=2).stderr
    )


@pytest.mark.full
@pytest.mark.parametrize(
    "keys", ["{from_champion: true}", "{}\n    init_from: models:/pets@champion"]
)
def test_retraining_starts_from_the_champion_once_there_is_one(new_workspace, keys):
    shell = new_workspace(PETS % keys)
    write(shell.root / "photos", album(range(60)))

    def retrain():
        return meshrun.retrain("pets", workspace=meshrun.Workspace(shell.root))

    first = retrain()
    assert (first["decision"], retrain()["decision"]) == ("promoted", "unchanged")
    write(shell.root / "photos", album(range(60, 70)))
    second = retrain()
    origin = read(f"{second['run_dir']}/run.json")["origin"]
    assert origin["mlflow_run_id"] == first["mlflow_run_id"]
    losses = [events(each["run_dir"], "step")[0]["loss"] for each in (first, second)]
    assert losses[1] < losses[0] / 2
