"""What users do to a workspace's own store, and what is delivered afterwards."""

import shutil

import pytest

from tests.workspaces import Shell, read

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def trained(new_workspace):
    shell = new_workspace()
    return shell, shell.json("train", "tiny", "--out", "runs/b")


@pytest.fixture
def copy(trained, tmp_path):
    shutil.copytree(trained[0].root, tmp_path / "copy", symlinks=True)
    return Shell(tmp_path / "copy")


def test_a_copied_workspace_uses_its_own_artifacts(trained, copy):
    assert copy.json("sync")["delivered"] == []
    client = copy.mlflow()
    run = client.get_run(trained[1]["mlflow_run_id"])
    model = client.get_logged_model(run.outputs.model_outputs[0].model_id)
    for uri in (run.info.artifact_uri, model.artifact_location):
        assert uri.startswith(f"{copy.root.as_uri()}/mlartifacts/tiny/")
    assert "plan.png" in {artifact.path for artifact in client.list_artifacts(run.info.run_id)}


def test_a_lost_store_is_filled_again_though_another_run_is_damaged(copy):
    (copy.root / "mlflow.db").unlink()
    (copy.root / "runs/a").mkdir()
    (copy.root / "runs/a/run.json").write_text("{")
    assert "runs/a" in copy.run("meshrun", "sync", status=1).stderr
    result = read(copy.root / "runs/b/result.json")
    run = copy.mlflow().get_run(result["mlflow_run_id"])
    assert run.data.metrics["test_accuracy"] == result["test_accuracy"]


def test_a_deleted_experiment_does_not_stop_tracking(copy):
    client = copy.mlflow()
    client.delete_experiment(client.get_experiment_by_name("tiny").experiment_id)
    (copy.root / "runs/b/mlflow.json").unlink()
    assert "was deleted" in copy.run("meshrun", "sync").stderr
    assert client.get_experiment(copy.mlflow_run("runs/b").info.experiment_id).name == "tiny (2)"


def test_a_run_goes_to_a_second_store_only_when_it_is_named(copy, tmp_path):
    copy.env["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/second.db"
    assert copy.json("sync")["delivered"] == []
    assert len(copy.json("sync", "runs/b")["delivered"]) == 1
