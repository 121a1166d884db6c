"""Models that are gathered by block, recomputed, or too large to load, with real workers."""

import json
import random

import pytest

from tests import published
from tests.modules import MODULE
from tests.workspaces import events, read

pytestmark = pytest.mark.heavy
# Its weights and its logits are both too large to be whole at once.
LLAMA = {"model_type": "llama", "vocab_size": 70_000, "hidden_size": 128, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128}
LLAMA |= {"attention_dropout": 0.1, "tie_word_embeddings": True}
PARAMS = """\
datasets:
  ids: {source: tokens, path: ids.npy, validation: 0.05, test: 0.05}
  shapes: {source: synthetic, image_size: 12, classes: 3, examples: 100, test_examples: 20}
experiments:
  llama:
    dataset: ids
    objective: causal_lm
    model: {name: transformers, id: llama, weights: none}
    context: 61
    devices: 1
    batch_size: 8
    steps: 2
    keep: best
    optimizer: {name: sgd, learning_rate: 0.5, clip_norm: 1}
  own:
    dataset: shapes
    model: {name: "my_models:build", dropout: 0.2}
    devices: 2
    batch_size: 16
    optimizer: {name: sgd, learning_rate: 0.05}
"""
SPLIT = ("devices=2", "sharding=fsdp")
LORA = "model.lora={rank: 2, match: '[qv]_proj'}"


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def shell(new_workspace):
    import numpy as np

    pytest.importorskip("transformers")
    shell = new_workspace(PARAMS)
    (shell.root / "llama").mkdir()
    (shell.root / "llama/config.json").write_text(json.dumps(LLAMA))
    (shell.root / "my_models.py").write_text(MODULE)
    np.save(shell.root / "ids.npy", random.Random(0).choices(range(0, 70_000, 997), k=3000))
    return shell


@pytest.fixture(scope="module")
def figures(shell):
    known = {}

    def figures(experiment, *settings):
        if (key := (experiment, *settings)) not in known:
            result = shell.json("train", experiment, *(f"--set={each}" for each in settings))
            steps = events(result["run_dir"], "step")
            known[key] = [step.get(name, 0) for step in steps for name in ("loss", "gradient_norm")]
            known[key] += [result["validation_loss"], result["test_loss"]]
        return known[key]

    return figures


@pytest.mark.parametrize(
    "settings",
    [
        ("engine=torch", "remat=true", *SPLIT),
        full(("engine=torch", "processes=2", "accumulate=2", *SPLIT)),
        full(("engine=torch", LORA, "remat=true", *SPLIT)),
        full(("processes=2", *SPLIT)),
        full((LORA, "remat=true", *SPLIT)),
        full(("engine=tensorflow", "remat=true", "devices=2")),
        full(("engine=torch_xla", "remat=true", *SPLIT)),
    ],
    ids=" ".join,
)
def test_a_language_model_gives_one_answer_however_little_of_it_is_held(figures, settings):
    whole = figures("llama", *[LORA] * (LORA in settings))
    assert figures("llama", *settings) == pytest.approx(whole, rel=2e-5)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["jax", "tensorflow", "torch", "torch_xla"])
def test_a_module_with_batch_norm_and_dropout_is_recomputed_alike(figures, engine):
    assert figures("own", f"engine={engine}", "remat=true") == pytest.approx(
        figures("own"), rel=1e-4
    )


def test_a_plan_needs_no_weights_and_a_run_is_refused_before_it_wants_them(shell):
    """The folder has only config.json. The weights would take 4.7 GB."""
    large = (
        "--set=model={name: transformers, id: llama, config: {hidden_size: 16384, head_dim: 64}}"
    )
    settings = [large, "--set=devices=8", "--set=optimizer={name: adamw}"]
    plan = shell.json("plan", "llama", *settings, "--set=accelerator=gpu", "--set=sharding=auto")
    assert plan["variables"][0]["shard_shape"] == [8750, 16384]
    assert "auto is fsdp" in plan["reason"]
    refused = shell.run("meshrun", "train", "llama", *settings, "--set=device_memory=1GB", status=2)
    assert "will not fit" in refused.stderr


@pytest.mark.full
def test_a_run_records_what_auto_chose_and_resumes_with_remat(shell):
    command = ["train", "own", "--out=auto", "--set=sharding=auto"]
    shell.json(*command, "--set=stop_at_step=2")
    record = read(shell.root / "auto/run.json")
    assert (record["asked"]["sharding"], record["experiment"]["sharding"]) == ("auto", [])
    assert shell.json(*command, "--resume", "--set=remat=true")["steps"] > 2


@pytest.mark.full
def test_a_pretrained_vit_is_planned_at_the_datas_size_without_its_weights(shell):
    published.transformers_model(shell.root / "vit", "vit", **published.VIT)
    (shell.root / "vit/model.safetensors").unlink()
    plan = shell.json("plan", "own", "--set=model={name: transformers, id: vit}")
    shapes = {each["path"]: each["shape"] for each in plan["variables"]}
    assert shapes["vit.embeddings.position_embeddings"] == [1, 1 + (12 // 4) ** 2, 16]
