"""The benchmarks run, and their baselines are the same models."""

import gzip
import re
import sys
from functools import partial

import numpy as np
import pytest
from keras import layers

from benchmarks.workloads import WORKLOADS
from meshrun.config.workspace import Workspace
from meshrun.models.keras import building
from meshrun.models.keras.model import KerasModel
from meshrun.planning.job import load
from tests.workspaces import REPOSITORY, Shell

ORCHESTRATION = ["prefect", "mlflow", "dvc", "pydantic", "typer", "psutil", "ruamel", "filelock"]


def test_the_workload_mnist_is_the_shipped_recipe():
    config, workload = load("mnist", None, Workspace(REPOSITORY)).config, WORKLOADS["mnist"]
    assert (config.model["name"], config.batch_size) == (workload.model, workload.batch_size)
    assert config.optimizer.model_dump() == workload.optimizer
    assert config.schedule.model_dump() == workload.schedule
    assert config.label_smoothing == workload.label_smoothing


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["sharded_cnn", "mnist", "resnet50"])
def test_pytorchs_model_is_the_keras_model(name, mesh_of_eight):
    import jax
    import torch

    from benchmarks.baselines.torch_models import MODELS

    workload, random = WORKLOADS[name], np.random.default_rng(0)
    shape = (32, 32, 3) if name == "resnet50" else workload.image_shape
    ours, theirs = building.build({"name": workload.model}, shape, 10), MODELS[workload.model](10)
    values, nn = {}, torch.nn
    modules = [m for m in theirs.modules() if hasattr(m, "weight")]
    # PyTorch lists a block's shortcut after its body.
    order = {"conv1": 1, "bn1": 2, "conv2": 3, "bn2": 4, "conv3": 5, "bn3": 6, "downsample": 7}
    weighted = [layer for layer in ours.layers if layer.weights]
    if name == "resnet50":
        blocks = [layer for layer in weighted if layer.name.startswith("layer")]
        blocks.sort(key=lambda x: (x.name[:8], order[x.name.split("_")[2]], x.name))
        weighted[2:-1] = blocks
    for layer, module in zip(weighted, modules, strict=True):
        if isinstance(layer, layers.BatchNormalization):
            module.weight.data.fill_(0.5 if layer.scale else 1)
            given = {"gamma": module.weight, "beta": module.bias}
            given |= {"moving_mean": module.running_mean, "moving_variance": module.running_var}
        elif isinstance(module, nn.Conv2d):
            given, channels = {"kernel": module.weight.permute(2, 3, 1, 0)}, module.out_channels
        else:  # the first of these follows a Flatten, whose order differs
            kernel = module.weight.unflatten(1, (channels, -1)).permute(2, 1, 0).flatten(0, 1)
            given, channels = {"kernel": kernel, "bias": module.bias}, module.out_features
        values |= {v.path: given[v.name].detach().numpy() for v in layer.weights}
    images, model = random.uniform(0, 255, (2, *shape)).astype("f"), KerasModel(ours)
    weights = [[values[v.path] for v in kind] for kind in (model.trainable, model.non_trainable)]
    expected = theirs.eval()(torch.tensor(images / 255).permute(0, 3, 1, 2)).detach()
    found = jax.jit(partial(model.apply, training=False))(weights, [images], None).value
    np.testing.assert_allclose(found, expected, atol=1e-5)
    trained = sum(weight.numel() for weight in theirs.parameters() if weight.requires_grad)
    assert trained == sum(weight.size for weight in weights[0])


@pytest.mark.heavy
@pytest.mark.full
def test_bench_gpu_runs_on_a_cpu_with_only_a_workers_dependencies(tmp_path):
    for package in ORCHESTRATION:
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    for stem, count in [("train", 420), ("t10k", 20)]:
        (tmp_path / f"{stem}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16 + 784 * count))
        )
        (tmp_path / f"{stem}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8 + count)))
    small = "--accelerator=cpu --engines=torch --modes=eager --model=mnist --rounds=1 --steps=2"
    given = f"PYTHON={sys.executable}", f"ARGS={small} --mnist={tmp_path}"
    told = Shell(REPOSITORY).run("make", "bench-gpu", *given, PYTHONPATH=str(tmp_path)).stdout
    assert re.search(r"meshrun, torch +[\d,.]+ \(", told)
    assert re.search(r"PyTorch, eager +[\d,.]+ \(", told)
    assert re.search(r"tokens/s.*\n +meshrun, torch +[\d,]+ .*%.*\n +PyTorch, eager", told)
    assert re.search(r"meshrun, torch .* s of training, to \d+", told)
