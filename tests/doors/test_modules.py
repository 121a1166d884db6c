"""A user's own PyTorch module, through the commands, with real workers."""

import json
import re
import sys

import numpy as np
import pytest

import meshrun
from meshrun import PreparedData
from meshrun.formats.checkpoints import Checkpoint, newest_first
from meshrun.planning.modules import traced_module
from meshrun.training.batches import Epoch
from tests.modules import MODULE, PARAMS
from tests.photos import album, write
from tests.workspaces import events, read

pytestmark = pytest.mark.heavy
DROPOUT = "model.dropout=0.2"
TENSOR = [
    "devices=4",
    "mesh={data: -1, model: 2}",
    "sharding=[{match: 'in_proj_weight|first.weight', spec: [model, null]}, "
    "{match: '(stem|twice).0.weight', spec: [model, null, null, null]}]",
]
SERVE = """\
import json, sys
sys.modules["meshrun"] = None
import mlflow.pyfunc, numpy
model = mlflow.pyfunc.load_model(sys.argv[1])
photos = numpy.array([open(sys.argv[2], "rb").read()], object)
print(json.dumps(model.predict(photos, params={"probabilities": True})[0]["probabilities"]))
assert ("torch" in sys.modules) == ("--pytorch" in sys.argv)
"""


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def shell(new_workspace):
    shell = new_workspace(PARAMS)
    write(shell.root, {"my_models.py": MODULE.encode()} | album(range(40), prefix="photos/"))
    return shell


def train(shell, *settings, experiment="own"):
    return shell.json("train", experiment, *(f"--set={each}" for each in settings))


def losses(result):
    return [step["loss"] for step in events(result["run_dir"], "step")]


def plain_loop(shell, microbatches=1, prepare=lambda module: None):
    """The losses and the final state of the experiment `own`, in PyTorch alone."""
    import torch

    fields = PreparedData.open(shell.root / shell.json("prepare", "shapes")["path"]).split("train")
    epoch, found, code = Epoch(fields._asdict(), 16, seed=0, number=1), [], {}
    exec(MODULE, code)
    torch.manual_seed(0)
    prepare(module := code["build"]((12, 12, 1), 3))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)
    for step in epoch.steps:
        batch = epoch.batch(step)
        images = torch.tensor(batch["images"]).permute(0, 3, 1, 2) / 255
        logits = torch.cat(list(map(module, images.chunk(microbatches))))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    assert len(found) == 10
    return found, {name: value.numpy() for name, value in module.state_dict().items()}


def assert_follows(result, expected):
    assert losses(result) == pytest.approx(expected[0], rel=2e-5)
    with np.load(f"{result['run_dir']}/model.npz") as saved:
        assert "tied.weight" not in saved
        for name, value in expected[1].items():
            assert saved[name.replace("tied.w", "first.w")] == pytest.approx(value, abs=2e-5), name


@pytest.fixture(scope="module")
def in_pytorch(shell):
    return plain_loop(shell)


@pytest.mark.parametrize(
    "settings",
    [
        "engine=jax tensor",
        "engine=tensorflow",
        "engine=torch sharding=fsdp",
        "engine=torch_xla",
        *(full(f"engine={x} devices=1") for x in ("jax", "tensorflow", "torch", "torch_xla")),
        full("engine=jax sharding=fsdp processes=2"),
        full("engine=torch rewrites=false"),
        full("engine=torch_xla tensor"),
    ],
)
def test_ten_steps_follow_a_plain_pytorch_loop(shell, in_pytorch, settings):
    given = [each for word in settings.split() for each in (TENSOR if word == "tensor" else [word])]
    assert_follows(train(shell, *given), in_pytorch)


@pytest.mark.parametrize("engine", [full("jax"), full("torch")])
def test_accumulating_is_a_loop_over_microbatches(shell, engine):
    assert_follows(train(shell, f"engine={engine}", "accumulate=2"), plain_loop(shell, 2))


@pytest.mark.parametrize("engine", ["jax", full("torch")])
def test_a_frozen_stem_runs_once_an_example_and_has_no_optimizer_state(shell, engine):
    result = train(shell, f"engine={engine}", "model.freeze=^stem")
    expected = plain_loop(shell, prepare=lambda module: module.stem.requires_grad_(False).eval())
    assert_follows(result, expected)
    assert events(result["run_dir"], "extracted")
    stored = Checkpoint(newest_first(shell.root / result["run_dir"] / "checkpoints")[0])
    assert "slots/head.weight/0" in stored
    assert "slots/stem.0.weight/0" not in stored


@pytest.mark.parametrize("engine", [full("jax"), full("tensorflow"), full("torch")])
def test_lora_changes_a_weight_by_its_rank_and_nothing_else(shell, engine):
    result = train(shell, f"engine={engine}", "model.lora={rank: 2, match: in_proj_weight}")
    start = plain_loop(shell, prepare=lambda module: module.register_forward_hook(_still))[1]
    with np.load(f"{result['run_dir']}/model.npz") as saved:
        change = saved["attention.in_proj_weight"] - start["attention.in_proj_weight"]
        assert np.linalg.matrix_rank(change, 1e-6) == 2
        assert np.array_equal(saved["first.weight"], start["first.weight"])


def _still(module, inputs, logits):
    return logits * 0


@pytest.mark.parametrize("engine", [full(x) for x in ("jax", "tensorflow", "torch", "torch_xla")])
def test_bfloat16_rounds_but_follows(shell, in_pytorch, engine):
    found = losses(train(shell, f"engine={engine}", "precision=bfloat16"))
    assert 1e-5 < np.abs(np.subtract(found, in_pytorch[0])).max() < 3e-2


@pytest.mark.full
def test_with_dropout_a_checkpoint_resumes_on_another_engine_and_mesh(shell, in_pytorch):
    unbroken = train(shell, DROPOUT, "epochs=2")
    assert losses(unbroken)[0] != pytest.approx(in_pytorch[0][0], rel=1e-3)
    settings = [f"--set={each}" for each in (DROPOUT, "epochs=2")]
    shell.json("train", "own", "--out=moved", *settings, "--set=stop_at_step=7")
    moved = ["--set=engine=torch", "--set=devices=1"]
    resumed = shell.json("train", "own", "--resume", "--out=moved", *settings, *moved)
    assert losses(resumed)[-13:] == pytest.approx(losses(unbroken)[7:], rel=1e-4)


@pytest.mark.parametrize("engines", ["torch", full("jax,tensorflow,torch_xla")])
def test_verify_finds_the_same_dropout_everywhere(shell, engines):
    choice = [
        f"--engines={engines}",
        "--devices=2",
        "--plans=fsdp,data" if "jax" in engines else "--plans=data",
    ]
    variants = shell.json("verify", "own", f"--set={DROPOUT}", *choice)["variants"]
    assert max(each["max_difference"] for each in variants if each["status"] == "ok") < 1e-4
    assert set(engines.split(",")) <= {
        each["result"]["engine"] for each in variants if each["result"]
    }


@pytest.mark.full
def test_tune_times_it(shell):
    assert shell.json("tune", "own", "--engines=jax,torch", "--budget=60")["best"]


def test_a_champion_is_retrained_evaluated_and_served_without_pytorch_or_meshrun(shell):
    (shell.root / "prefect.yaml").unlink()
    result = shell.json("retrain", "pets")
    assert result["decision"] == "promoted"
    champion, photo = "models:/pets@champion", "photos/dog/0.jpeg"
    (row,) = shell.json("predict", champion, photo, "--engine=torch")
    scored = shell.json("evaluate", champion, "--dataset=pets")
    assert scored["accuracy"] == read(f"{result['run_dir']}/result.json")["test_accuracy"] > 0.8
    store = f"sqlite:///{shell.root}/mlflow.db"
    served = shell.run(sys.executable, "-c", SERVE, champion, photo, MLFLOW_TRACKING_URI=store)
    assert json.loads(served.stdout) == pytest.approx(row["probabilities"], abs=1e-5)


@pytest.mark.full
def test_an_operation_that_only_pytorch_has_is_refused_elsewhere_and_served_with_it(shell):
    (shell.root / "spectral.py").write_text(
        MODULE.replace("self.stem(x)", "self.stem(torch.fft.fft(x).abs())")
    )
    model = "model.name=spectral:build"
    refused = shell.run("meshrun", "train", "pets", f"--set={model}", status=2).stderr
    assert re.search(r"spectral.py, line \d+.*fft.*engine=torch", refused)
    result, photo = train(shell, model, "engine=torch", experiment="pets"), "photos/dog/0.jpeg"
    (row,) = shell.json("predict", result["run_dir"], photo)
    served = shell.run(
        *("env", "-u", "KERAS_BACKEND", sys.executable, "-c", SERVE),
        *(f"runs:/{result['mlflow_run_id']}/model", photo, "--pytorch"),
        MLFLOW_TRACKING_URI=f"sqlite:///{shell.root}/mlflow.db",
    )
    assert json.loads(served.stdout) == pytest.approx(row["probabilities"], abs=1e-5)


@pytest.mark.full
def test_dvc_reruns_after_an_edit_to_the_module(new_workspace):
    shell = new_workspace(PARAMS)
    (shell.root / "my_models.py").write_text(MODULE)

    def first_loss():
        stages = re.findall(r"Running stage '(\w+)", shell.run("dvc", "repro").stdout)
        return "train" in stages and events(max(shell.root.glob("runs/*")), "step")[0]["loss"]

    before = first_loss()
    assert first_loss() is False
    shell.edit("torch.tanh", "torch.sigmoid", "my_models.py")
    assert first_loss() not in (False, before)


@pytest.mark.full
def test_other_outputs_in_training_are_refused(shell):
    source = MODULE + (
        "\nclass Cut(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x[:, :2] if self.training else x\n"
        "def cut(input_shape, num_classes):\n"
        "    return torch.nn.Sequential(build(input_shape, num_classes), Cut())\n"
    )
    (shell.root / "cut.py").write_text(source)
    said = shell.run("meshrun", "plan", "own", "--set=model.name=cut:cut", status=2).stderr
    assert "the shape [2] in train(), and [3] in eval()" in said


@pytest.mark.full
def test_a_program_traces_once_and_again_after_the_caches_were_removed(new_workspace, caplog):
    write(root := new_workspace(PARAMS).root, {"my_models.py": MODULE.encode()})
    job = meshrun.load("own", workspace=(workspace := meshrun.Workspace(root)))
    with caplog.at_level("INFO", "meshrun"):
        meshrun.plan(job, meshrun.detect_hardware())
        file = traced_module(job)
    assert caplog.text.count("Building the model") == 1
    meshrun.clean(caches=True, yes=True, workspace=workspace)
    assert not file.exists()
    assert traced_module(job).exists()
