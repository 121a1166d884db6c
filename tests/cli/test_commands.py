import subprocess
import sys

import pytest

from meshrun import InputError
from meshrun.tracking.store import Store
from meshrun.versioning import dvc
from meshrun.workflows.init import DVC_CONFIG, GITIGNORE, init
from tests.workspaces import REPOSITORY, Shell

HEAVY = {"jax", "keras", "mlflow", "prefect", "dvc", "matplotlib", "pandas", "scipy"}


@pytest.mark.parametrize(
    ("command", "fragment"),
    [
        ("train minst", "Did you mean 'mnist'"),
        ("train mnist --set batch_size=0", "experiments.mnist.batch_size"),
        ("train mnist --set batch_size=4000", "larger than the 3,600 training examples"),
        ("train mnist --set accelerator=tpu", "no TPU"),
        ("train mnist --set devices=2 --set mesh.model=4", "accelerator=cpu"),
        ("train mnist --out params.yaml/run", "is a file"),
        ("train mnist --out .", "is not empty"),
        ("run train --set sharding=[{match,spec}]", "sharding.0.match"),
        ("sync params.yaml", "no run folder"),
        ("prepare digit", "Did you mean 'digits'"),
        ("run train-mnst", "Did you mean 'train-mnist'"),
        ("run train-mnist --set epoch=1", "Did you mean 'epochs'"),
        ("run train --param experiment=tiny --param overrides=3", "KEY=VALUE"),
        ("train mnist --set python=nowhere/python", "there is no interpreter"),
        ("plan mnist --device-memory 16", "such as 16GB"),
        ("compare mnist", "nothing to compare"),
        ("compare mnist --vary engin=jax", "Did you mean 'engine'"),
        ("compare mnist --vary epochs=0,-1", "none of the variants can run"),
        ("verify mnist --engines torchxla", "Did you mean 'torch_xla'"),
        ("verify mnist --devices two", "--devices"),
        ("train mnist --set model=my_models:build", "there is no my_models.py"),
        ("train mnist --set model=my_models.py:build", "should be module:function"),
        ("restore 123", "no MLflow run id"),
        ("retrain minst", "Did you mean 'mnist'"),
        ("retrain mnist --set retrain.confidence=95", "retrain.confidence"),
        ("retrain mnist --set retrain.timezone=Paris", "such as UTC"),
        ("retrain mnist --set retrain.margine=0.01", "Did you mean 'margin'"),
        ("rollback minst", "Did you mean 'mnist'"),
        ("worker", "set PREFECT_API_URL"),
        ("regress mnist --baseline python --candidate nowhere", "--candidate: there is no"),
        ("regress mnist --baseline python --candidate python --threshold 5", "0.05 for 5%"),
        ("report nowhere", "no run folder"),
        ("report --out params.yaml", "ends with .html"),
        ("init .", "already has params.yaml"),
    ],
)
def test_bad_input_exits_2_with_nothing_written_and_no_framework_loaded(bare, command, fragment):
    (bare.root / "prefect.yaml").write_bytes((REPOSITORY / "prefect.yaml").read_bytes())
    before = set(bare.root.iterdir())
    done = Shell(bare.root).run("meshrun", *command.split(), status=2, PYTHONPROFILEIMPORTTIME="1")
    assert fragment in done.stderr
    assert "Traceback" not in done.stderr
    assert done.stdout == ""
    assert set(bare.root.iterdir()) == before
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize("uri", ["./mlruns", "localhost:5000"])
def test_a_tracking_uri_that_cannot_work_is_named(bare, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
        Store(bare)


def test_outside_a_workspace_the_remedy_is_init(tmp_path):
    assert "meshrun init" in Shell(tmp_path).run("meshrun", "train", "mnist", status=2).stderr


def test_hardware_needs_no_workspace(tmp_path):
    found = Shell(tmp_path).json("hardware")
    assert found["devices"][-1]["cores"] >= 1
    assert "cpu" in found["engines"]["jax"]["usable"]


def test_plan_needs_no_data(new_workspace):
    shell = new_workspace(params=None)
    plan = shell.json("plan", "mnist-sharded", "--picture", "plan.png")
    assert plan["mesh"] == {"data": 2, "model": 4}
    sharded = {v["path"]: v["shard_shape"] for v in plan["variables"] if any(v["spec"])}
    assert sharded == {"large_k/kernel": [6, 6, 24, 8]}
    assert (shell.root / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert not (shell.root / "data").exists()


def test_a_plan_for_256_devices_needs_none_of_them_and_warns_if_it_will_not_fit(new_workspace):
    shell = new_workspace(params=None)
    command = ["plan", "resnet50-synthetic", "--set=accelerator=tpu", "--set=devices=256"]
    command.append("--set=python=/on/the/tpu/host/bin/python")
    too_little = f"--device-memory={shell.json(*command)['peak_bytes_per_device'] // 10**6 - 1}MB"
    whole = shell.json(*command, too_little)
    assert whole["bytes_per_device"] == 4 * (2 * 25_557_032 + 53_120)  # as torchvision counts
    assert "cannot train this plan" in whole["warnings"][0]
    assert "will not fit" in whole["warnings"][1]
    split = shell.json(*command, too_little, "--set=sharding=fsdp")
    assert split["bytes_per_device"] < whole["bytes_per_device"] / 20
    assert len(split["warnings"]) == 1
    drawn = shell.run("meshrun", *command, "--set=batch_size_per_device=1024")
    assert "253 more" in drawn.stdout
    assert "--set remat=true --set accumulate=" in drawn.stderr
    assert "taken to have 17.2 GB" in drawn.stderr


def test_init_commits_a_workspace_even_where_git_knows_no_name(tmp_path):
    (tmp_path / "config").write_text("[user]\nuseConfigOnly = true\n")
    shell = Shell(tmp_path, GIT_CONFIG_GLOBAL=str(tmp_path / "config"), GIT_CONFIG_NOSYSTEM="1")
    shell.run("meshrun", "init", "new/ws")
    assert shell.run("git", "-C", "new/ws", "status", "--porcelain").stdout == ""
    tracked = shell.run("git", "-C", "new/ws", "ls-files").stdout.split()
    assert {"params.yaml", "dvc.yaml", "prefect.yaml", "flows/train.py", ".dvc/config"} < {*tracked}


def test_an_init_that_fails_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "notes.txt").touch()
    monkeypatch.setattr(dvc, "call", interrupt)
    for folder in (tmp_path, tmp_path / "new/ws"):
        with pytest.raises(KeyboardInterrupt):
            init(folder)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_repository_is_set_up_as_a_workspace_is():
    assert (REPOSITORY / ".gitignore").read_text().startswith(GITIGNORE)
    assert (REPOSITORY / ".dvc/config").read_text() == DVC_CONFIG


def test_telemetry_is_off_unless_the_user_says_otherwise():
    names = ["MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"]
    script = f"import meshrun, os; print(*map(os.getenv, {names}))"
    output = subprocess.check_output([sys.executable, "-c", script], env={"DO_NOT_TRACK": "0"})
    assert output.split() == [b"true", b"0"]
