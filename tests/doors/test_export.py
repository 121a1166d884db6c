"""Train a PyTorch model, export it, and load it in its own library without meshrun."""

import json
import socket
import sys
from pathlib import Path

import pytest

import meshrun
from tests import published
from tests.exports.loading import as_predicted, loaded
from tests.photos import album, encoded, pixels, write
from tests.published import TIMM_RESNET, TIMM_VIT, VIT

pytestmark = pytest.mark.heavy
OWN = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, classes, width, softmax):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width)
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.head, self.softmax = nn.Linear(width, classes), softmax
        self.register_buffer("order", torch.randperm(width))
        self.register_buffer("kept", torch.rand(width) < 0.9)
        self.register_buffer("half_each", torch.full((width,), 0.5), persistent=False)

    def forward(self, x):
        x = self.norm(self.convolution(x)).relu().mean((2, 3))
        x = self.second(self.first(x).tanh())[:, self.order] * self.kept * self.half_each
        return self.head(x).softmax(1) if self.softmax else self.head(x)

def build(shape, classes, width, softmax=False):
    return Net(classes, width, softmax)
"""
DATASETS = {
    "colour": {"image_size": 12},  # the published ones have 16
    "cropped": {"image_size": 16, "resize": "crop"},
    "grey": {"image_size": 12, "channels": 1},
}
LORA = {"rank": 2, "alpha": 5, "match": "q_proj|fc1|projection|position"}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}
# Each run's data set and model, and the routes by which its folder is used.
LIBRARY, ADAPTER = ["manifest", "library"], ["manifest", "library", "adapter"]
QUICK = {
    "own": ("colour", {"name": "own:build", "width": 6}, ["manifest"]),
    "timm": ("cropped", {"name": "timm", "id": "timm-resnet"}, LIBRARY),
    "lora": ("colour", {"name": "transformers", "id": "vit", "lora": LORA}, ADAPTER),
}
MORE = {
    "softmax": ("colour", {"name": "own:build", "width": 6, "softmax": True}, ["manifest"]),
    "timm-lora": (
        "grey",
        {"name": "timm", "id": "timm-vit", "lora": {"rank": 2, "match": "qkv"}},
        LIBRARY,
    ),
    "timm-grey": ("grey", {"name": "timm", "id": "timm-vit", "config": {"in_chans": 1}}, LIBRARY),
    "bgr": ("cropped", {"name": "transformers", "id": "bgr"}, LIBRARY),
    "grey": ("grey", {"name": "transformers", "id": "vit", "config": {"num_channels": 1}}, LIBRARY),
    "lora-and-more": (
        "cropped",
        {
            "name": "transformers",
            "id": "resnet",
            "freeze": "embedder",
            "lora": {"rank": 2, "match": "layer.1"},
        },
        ADAPTER,
    ),
    "lora-from-seed": (
        "colour",
        {"name": "transformers", "id": "vit", "weights": "none", "lora": LORA},
        ADAPTER,
    ),
    "tuned": ("colour", {"name": "transformers", "id": "vit"}, LIBRARY),
    # Its adapter is for the published weights, so it must carry all that the other run changed.
    "lora-on-tuned": ("colour", {"name": "transformers", "id": "vit", "lora": LORA}, ADAPTER),
    "own-code": (
        "colour",
        {"name": "transformers", "id": "mean", "trust_remote_code": True},
        LIBRARY,
    ),
}
# Of a size that is cropped by whole pixels, and in a format that is decoded in one way only.
PHOTOS = {f"new/{label}.png": encoded(pixels(label, 99, (32, 48))) for label in ("cat", "ant")}
WITHOUT_PYTORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "keras", "jax", "timm", "transformers"]))
import meshrun
for out, source in json.loads(sys.argv[1]).items():
    meshrun.export(source, out)
"""


@pytest.fixture(scope="module")
def shell(new_workspace):
    common = {"devices": 1, "batch_size": 12, "epochs": 3}
    common["optimizer"] = {"name": "adam", "learning_rate": 0.01}
    params = {
        "datasets": {k: {"source": "folder", "path": "photos"} | v for k, v in DATASETS.items()},
        "experiments": {
            name: {"dataset": data, "model": model, **common}
            for name, (data, model, _) in (QUICK | MORE).items()
        },
    }
    params["experiments"]["lora-on-tuned"] |= {"init_from": "best:tuned", "epochs": 1}
    shell = new_workspace(json.dumps(params))
    root = shell.root
    write(root, album(classes=("cat", "dog", "émeu"), prefix="photos/") | PHOTOS)
    (root / "own.py").write_text(OWN)
    published.timm_model(root / "timm-resnet", "resnet18", **TIMM_RESNET)
    published.timm_model(root / "timm-vit", "vit_tiny_patch16_224", **TIMM_VIT)
    published.transformers_model(root / "vit", "vit", **VIT)
    published.transformers_model(root / "resnet", "resnet", **RESNET)
    bgr = {"image_processor_type": "MobileViTImageProcessor"}
    published.transformers_model(root / "bgr", "resnet", bgr, **RESNET)
    published.with_its_own_code(root / "mean")
    return shell


@pytest.mark.parametrize("runs", [QUICK, pytest.param(MORE, marks=pytest.mark.full)], ids=",".join)
def test_each_library_predicts_what_meshrun_does(shell, runs, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))  # a model's own code is copied there
    monkeypatch.chdir(shell.root)
    sources, expected = {}, {}
    for name, (_, _, routes) in runs.items():
        result, out = meshrun.train(name), f"exported/{name}"
        uri = f"runs:/{result['mlflow_run_id']}/model"
        sources[out] = uri if name == "own" else result["run_dir"]
        rows = meshrun.predict(result["run_dir"], PHOTOS)
        # Certainty would hide a difference.
        assert any(max(row["probabilities"].values()) < 0.99 for row in rows), name
        # A library resizes with other rounding.
        expected[out] = {x: as_predicted(rows, 5e-3 if x == "library" else 1e-5) for x in routes}
    shell.run(sys.executable, "-c", WITHOUT_PYTORCH, json.dumps(sources))
    modes = {path.stat().st_mode for path in Path("exported").rglob("*") if path.is_file()}
    assert modes == {Path("own.py").stat().st_mode}
    found = loaded(shell, expected, PHOTOS)
    for out in expected:
        assert found[out] == expected[out], out


@pytest.mark.full
def test_an_outage_of_the_hub_is_an_error_that_a_flow_retries(shell, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.chdir(shell.root)
        with pytest.raises(meshrun.TransientError, match="Try again later"):
            meshrun.train("timm", ["model.id=resnet18.a1_in1k"])
