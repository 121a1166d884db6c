"""A sample of the matrix, on real digits. `make verify` runs all of it."""

import json
import shutil

import pytest

from tests.workspaces import REPOSITORY, read

pytestmark = pytest.mark.heavy

PARAMS = """\
datasets:
  digits: {source: mnist-5k}
experiments:
  sharded: {dataset: digits, model: sharded_cnn, batch_size: 96}
  pooled: {dataset: digits, model: pooled_cnn, batch_size_per_device: 64, optimizer: rmsprop}
  recipe:
    dataset: digits
    model: sharded_cnn
    batch_size: 96
    steps: 500
    validate_every: 7
    average: 0.9
    optimizer:
      name: muon
      decay: matrices
      clip_norm: 0.1
      learning_rate_factors: [{match: logits, factor: 0.5}]
"""


@pytest.fixture(scope="module")
def shell(new_workspace):
    return new_workspace(PARAMS)


def verify(shell, *arguments, status, **env):
    done = shell.run("meshrun", "verify", *arguments, "--json", status=status, **env)
    assert "constant rate" in done.stderr
    assert "in float32, with full matmuls" in done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("experiment", "choice", "cells"),
    [
        ("sharded", ["--devices=4", "--plans=data", "--engines=jax,tensorflow,torch"], 7),
        pytest.param(
            "pooled",
            ["--devices=8", "--plans=2d", "--engines=torch_xla"],
            3,
            marks=pytest.mark.full,
        ),
        pytest.param(
            "recipe",
            ["--devices=2", "--plans=fsdp", "--engines=jax,torch,torch_xla"],
            7,
            marks=pytest.mark.full,
        ),
    ],
)
def test_engines_devices_and_plans_agree_and_mlflow_has_the_proof(shell, experiment, choice, cells):
    result = verify(shell, experiment, *choice, status=0)
    variants = result["variants"]
    assert [variant["status"] for variant in variants] == ["ok"] * cells
    assert max(variant["first_loss_difference"] for variant in variants) < 1e-5
    largest = max(variant["max_difference"] for variant in variants)
    assert 0 < largest < 2e-3
    assert variants[-1]["result"]["weights_sha256"] == variants[-2]["result"]["weights_sha256"]

    parent = shell.mlflow().get_run(result["mlflow_run_id"])
    assert (parent.data.tags["verdict"], parent.data.metrics["max_difference"]) == (
        "agree",
        largest,
    )
    child = shell.mlflow_run(variants[-1]["result"]["run_dir"])
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.data.metrics["max_difference"] == variants[-1]["max_difference"]
    assert len(shell.mlflow().get_metric_history(child.info.run_id, "loss")) == 20
    assert read(f"{result['run_dir']}/verify.json")["variants"] == result["variants"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("file", "right", "wrong", "layer"),
    [
        (
            "engines/tensorflow.py",
            "return figures, gradients",
            "return figures, [gradient * len(self._devices) for gradient in gradients]",
            "logits",
        ),
        ("models/keras/moments.py", "mean_over_replicas(x) if", "x if", "conv_1_norm"),
    ],
    ids=["gradients summed", "BatchNorm on each replica"],
)
def test_a_planted_fault_is_caught_and_its_layer_named(shell, tmp_path, file, right, wrong, layer):
    source = shutil.copytree(REPOSITORY / "src/meshrun", tmp_path / "meshrun") / file
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    choice = ["--engines=tensorflow", "--devices=2", "--plans=data"]
    result = verify(shell, "sharded", *choice, status=1, PYTHONPATH=str(tmp_path))
    cell = result["variants"][1]
    assert (cell["status"], cell["first_layer"]) == ("disagrees", layer)
    assert f"the first layer that differs is {layer}" in cell["reason"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("file", "right", "wrong", "reason"),
    [
        ("engines/torch_collectives.py", "_summed(torch.stack(of", "(torch.stack(of", "gradient"),
        (
            "training/optimizers.py",
            "shards.on_gathered(at, whole, direction)",
            "whole(direction)",
            "differs by",
        ),
        (
            "training/averaging.py",
            "- average) * share",
            "- average) * (share if type(shards) is Shards else 1)",
            "the average of",
        ),
    ],
    ids=["each shard's own norm", "Muon on each shard", "no averaging"],
)
def test_a_planted_fault_in_the_recipe_is_caught(shell, tmp_path, file, right, wrong, reason):
    source = shutil.copytree(REPOSITORY / "src/meshrun", tmp_path / "meshrun") / file
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    choice = ["--engines=jax,torch", "--devices=2", "--plans=fsdp"]
    result = verify(shell, "recipe", *choice, status=1, PYTHONPATH=str(tmp_path))
    cells = {cell["name"]: cell for cell in result["variants"]}
    assert cells["jax, 2 cpu, fsdp"]["status"] == "ok"
    assert cells["torch, 2 cpu, fsdp"]["status"] == "disagrees"
    assert reason in cells["torch, 2 cpu, fsdp"]["reason"]


@pytest.mark.full
def test_where_one_ulp_passes_the_limit_the_answer_is_inconclusive(shell):
    """BatchNorm over three examples makes training chaotic."""
    chaos = ["--set=model={name: compact_cnn, init: glorot}", "--set=batch_size=3"]
    result = verify(
        shell, "sharded", *chaos, "--engines=jax", "--devices=1", "--plans=data", status=3
    )
    assert result["sensitivity"][-1]["max_difference"] > 2e-3
    assert "disagrees" not in [variant["status"] for variant in result["variants"]]
