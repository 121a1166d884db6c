"""`meshrun train`, with real workers and a real MLflow store."""

import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import meshrun
from meshrun.launch import kept_worker, local
from tests.long_runs import saved_steps
from tests.workspaces import SHARED_DATA, all_gone, descendants, events, needs_mnist, read, wait_for


@pytest.fixture(scope="module")
def shell(new_workspace):
    return new_workspace()


@pytest.fixture(scope="module")
def result(shell):
    return shell.json("train", "mnist", "--out", "first")


def test_the_model_learns_real_digits(result):
    assert result["test_accuracy"] > 0.93
    assert result["validation_accuracy"] > 0.93


def test_the_accuracy_is_that_of_the_saved_model_in_plain_keras(shell, result, mesh_of_eight):
    import keras

    data = shell.root / "data/experiments/mnist"
    model = keras.saving.load_model(shell.root / "first/model.keras")
    predicted = model.predict(np.load(data / "test-images.npy"), 1000, verbose=0).argmax(1)
    assert (predicted == np.load(data / "test-labels.npy")).mean() == result["test_accuracy"]


def test_the_run_folder_has_the_result_and_every_step(shell, result):
    folder = shell.root / "first"
    assert read(folder / "result.json") == result
    assert (result["run_dir"], result["steps"], result["engine"]) == (str(folder), 112, "jax")
    assert [event["step"] for event in events(folder, "step")] == list(range(1, 113))


def test_mlflow_has_the_parameters_as_resolved_and_the_provenance(shell, result):
    run = shell.mlflow().get_run(result["mlflow_run_id"])
    devices = str(result["devices"])
    assert run.info.status == "FINISHED"
    assert run.data.params.items() >= {
        ("optimizer.learning_rate", "0.01"),
        ("optimizer.beta_2", "0.999"),
        ("model.width", "8"),
        ("dataset.source", "mnist-5k"),
        ("accelerator", "cpu"),
        ("devices", devices),
        ("mesh.data", devices),
    }
    tags = run.data.tags
    assert tags["mlflow.source.git.commit"] == shell.run("git", "rev-parse", "HEAD").stdout.strip()
    assert f"md5: {tags['dvc_hash']}" in (shell.root / "dvc.lock").read_text()
    assert tags["data_fingerprint"] == shell.json("prepare", "digits")["fingerprint"]
    assert tags["hardware"].startswith("cpu: ")
    assert tags["version.numpy"] == np.__version__


def test_mlflow_has_the_figures_curves_and_pictures(shell, result):
    client, run_id = shell.mlflow(), result["mlflow_run_id"]
    figures = {name: value for name, value in result.items() if type(value) in (int, float)}
    del figures["version"]
    assert client.get_run(run_id).data.metrics.items() >= figures.items()

    def curve(name):
        return sorted(
            (point.step, point.value) for point in client.get_metric_history(run_id, name)
        )

    steps = events(result["run_dir"], "step")
    logged = [event for event in steps if "throughput" in event]
    assert 1 < len(logged) < len(steps)
    for name, points in [("loss", steps), ("learning_rate", logged), ("throughput", logged)]:
        assert curve(name) == [(event["step"], event[name]) for event in points]
    for name in ("train_loss", "train_accuracy", "validation_loss", "validation_accuracy"):
        assert [epoch for epoch, _ in curve(name)] == [1, 2]
    artifacts = {artifact.path for artifact in client.list_artifacts(run_id)}
    assert artifacts >= {"plan.json", "plan.png", "confusion_matrix.png", "mistakes.png"}


@pytest.mark.heavy
@pytest.mark.full
def test_the_logged_model_gives_the_reported_accuracy_without_meshrun(shell, result):
    script = """
import os, sys
sys.modules["meshrun"] = None
del os.environ["KERAS_BACKEND"]
import mlflow, numpy as np
mlflow.set_tracking_uri("sqlite:///mlflow.db")
uri = f"runs:/{sys.argv[1]}/model"
model = mlflow.pyfunc.load_model(uri)
assert model.metadata.signature and model.metadata.metadata["image_shape"] == [28, 28, 1]
images, labels = (np.load(f"data/experiments/mnist/test-{x}.npy") for x in ("images", "labels"))
probabilities = model.predict(images.astype("float32"))
assert np.allclose(probabilities.sum(1), 1, atol=1e-5)
assert mlflow.keras.load_model(uri).output_shape == (None, 10)
print((probabilities.argmax(1) == labels).mean())
"""
    printed = shell.run(sys.executable, "-c", script, result["mlflow_run_id"]).stdout
    assert float(printed) == result["test_accuracy"]


def test_out_that_holds_another_run_is_refused_and_untouched(shell, result):
    done = shell.run("meshrun", "train", "mnist", "--out", "first", status=2)
    assert "holds another run" in done.stderr
    assert read(shell.root / "first/result.json") == result


def test_a_loss_that_turns_nan_fails_the_run_at_its_step(shell, result):
    blow_up = "optimizer.learning_rate=1e30"
    done = shell.run("meshrun", "train", "mnist", "--set", blow_up, "--out", "nan", status=1)
    *sound, last = events(shell.root / "nan", "step")
    assert last["loss"] is None
    assert all(np.isfinite(event["loss"]) for event in sound)
    assert f"at step {last['step']}." in done.stderr
    assert "Traceback" not in done.stderr
    run = shell.mlflow_run("nan")
    assert run.info.status == "FAILED"
    assert f"at step {last['step']}." in run.data.tags["reason"]
    assert not (shell.root / "nan/model.keras").exists()


@pytest.mark.full
def test_ctrl_c_saves_the_last_step_and_leaves_no_process(shell, result):
    folder = shell.root / "interrupted"
    with shell.start(
        "meshrun", "train", "mnist", "--set", "epochs=999", "--out", folder
    ) as process:
        wait_for(lambda: events(folder, "step"))
        children = descendants(process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 128 + signal.SIGINT
    assert all_gone(children)
    assert saved_steps(folder)[-1] == events(folder, "step")[-1]["step"]
    run = shell.mlflow_run(folder)
    assert run.info.status == "KILLED"
    assert "SIGINT" in run.data.tags["reason"]


@pytest.mark.heavy
@pytest.mark.full
@needs_mnist
def test_the_shipped_experiments_on_all_of_mnist(new_workspace):
    shell = new_workspace(params=None)
    shell.env["MESHRUN_MIRROR"] = str(SHARED_DATA)
    assert shell.json("train", "mnist")["test_accuracy"] >= 0.99

    sharded = shell.json("train", "mnist-sharded", "--set", "stop_at_step=60")
    assert (sharded["devices"], sharded["steps"]) == (8, 60)
    assert sharded["test_accuracy"] > 0.9
    last = events(Path(sharded["run_dir"]), "step")[-1]
    assert last["learning_rate"] == pytest.approx(0.01 * 0.6 ** (59 / (57000 // 192)))


@pytest.mark.heavy
def test_the_worker_that_starts_during_planning_trains_and_scores(shell, monkeypatch):
    monkeypatch.setattr(kept_worker, "started_worker", spy := Mock(wraps=local.started_worker))
    result = meshrun.train("tiny", ["remat=true"], workspace=meshrun.Workspace(shell.root))
    assert "test_accuracy" in result
    assert [call.args[0]["job"] for call in spy.call_args_list] == [None]
