"""Training on text from the command line: checkpoints, engines, hosts and models of one's own."""

import math
import re
import shutil

import pytest

import meshrun
from tests.file_damage import overwrite, truncate
from tests.training import texts
from tests.workspaces import REPOSITORY, events

pytestmark = pytest.mark.heavy
full = pytest.mark.full
MASKED = ["--set=objective=masked_lm", "--set=optimizer={name: adamw, clip_norm: 1}"]
PEEKING = """
def peeking(input_shape, num_classes, vocabulary):
    wide = keras.layers.Conv1D(num_classes, 3, padding="same")
    return keras.Sequential([keras.layers.Embedding(vocabulary, 8), wide])


def bag(input_shape, num_classes, vocabulary):
    layers = [keras.layers.Embedding(vocabulary, 8), keras.layers.GlobalMaxPooling1D()]
    return keras.Sequential([*layers, keras.layers.Dense(num_classes, "softmax")])
"""


@pytest.fixture(scope="module")
def shell(new_workspace):
    made = new_workspace(texts.PARAMS)
    texts.write(made.root)
    guide = (REPOSITORY / "docs/start/text.md").read_text("utf-8")
    (made.root / "own.py").write_text(re.findall(r"```python\n(.*?)```", guide, re.S)[0] + PEEKING)
    return made


@pytest.fixture(scope="module")
def whole(shell):
    return shell.json("train", "gpt", *MASKED, "--out=runs/whole")


def losses(result):
    return [step["loss"] for step in events(result["run_dir"], "step")]


def test_the_result_and_mlflow_have_a_language_models_figures(shell, whole):
    assert whole["test_perplexity"] == pytest.approx(math.exp(whole["test_loss"]))
    assert whole["test_bits_per_byte"] > whole["test_loss"] / math.log(
        2
    )  # end tokens have no bytes
    logged = shell.mlflow_run(whole["run_dir"]).data
    for name in ("validation_loss", "test_loss", "test_perplexity", "tokens_per_second"):
        assert logged.metrics[name] == pytest.approx(whole[name])
    assert (logged.params["objective"], logged.params["context"]) == ("masked_lm", "32")


@full
def test_a_resumed_run_ends_with_the_same_weights_though_its_tokens_were_damaged(shell, whole):
    shell.json("train", "gpt", *MASKED, "--out=runs/parts", "--set=stop_at_step=2")
    for file in (shell.root / ".meshrun/tokens").glob("*/train-ids.npy"):
        overwrite(file)
    resumed = shell.json("train", "gpt", *MASKED, "--out=runs/parts", "--resume")
    for name in ("weights_sha256", "test_loss"):
        assert resumed[name] == whole[name]
    changed = ["--out=runs/parts", "--resume", "--set=context=64"]
    refused = shell.run("meshrun", "train", "gpt", *MASKED, *changed, status=2)
    assert "context: was 32, is 64" in refused.stderr


@full
@pytest.mark.parametrize(
    "changes",
    [
        "engine=tensorflow devices=2",
        "engine=torch devices=2 sharding=fsdp",
        "engine=torch_xla devices=2 sharding=fsdp",
        "devices=2 processes=2 sharding=fsdp accumulate=2",
        "engine=torch",
        "engine=tensorflow",
    ],
)
def test_engines_and_hosts_give_the_same_losses(shell, whole, changes):
    other = shell.json("train", "gpt", *MASKED, *(f"--set={each}" for each in changes.split()))
    assert losses(other) == pytest.approx(losses(whole), rel=1e-4)
    assert other["test_loss"] == pytest.approx(whole["test_loss"], rel=1e-4)


@full
@pytest.mark.parametrize("engine", ["jax", "tensorflow", "torch", "torch_xla"])
def test_bfloat16_follows_float32(shell, whole, engine):
    changes = ["--set=precision=bfloat16", f"--set=engine={engine}", "--set=rewrites=false"]
    other = shell.json("train", "gpt", *MASKED, *changes)
    assert losses(other) == pytest.approx(losses(whole), rel=1e-2)
    assert losses(other) != losses(whole)


@full
def test_a_classifier_starts_from_a_language_model_with_another_tokenizer(shell, whole):
    changes = ["objective=classification", "init_from=runs/whole", "tokenizer=bytes", "steps=20"]
    changes += ["model.attention=full", "model.freeze=true"]
    done = shell.run("meshrun", "train", "gpt", *(f"--set={each}" for each in changes))
    assert "The embeddings of 11 tokens are taken" in done.stderr  # 8 letters, a stop, 2 special
    assert "Starting afresh, since the classes differ: logits/kernel, logits/bias" in done.stderr
    assert "100.00% on test" in done.stdout


@full
def test_keras_models_of_ones_own_train_unless_they_see_the_future(shell):
    result = shell.json("train", "gpt", '--set=model={name: "own:build"}', "--set=steps=40")
    assert result["test_loss"] < 0.9 * losses(result)[0]
    bag = ['--set=model={name: "own:bag"}', "--set=objective=classification", "--set=steps=40"]
    assert shell.json("train", "gpt", *bag)["test_accuracy"] == 1
    refused = shell.run("meshrun", "train", "gpt", '--set=model={name: "own:peeking"}', status=2)
    assert "depend on later tokens" in refused.stderr


@full
def test_a_sweeps_trial_on_tensorflow_inherits_nothing_from_the_one_before(shell):
    keys = [*MASKED, "--set=engine=tensorflow"]
    trials = shell.json("sweep", "gpt", *keys, "--vary=optimizer.learning_rate=0.01,0.03")["trials"]
    rate = trials[1]["settings"]["optimizer.learning_rate"]
    alone = shell.json("train", "gpt", *keys, f"--set=optimizer.learning_rate={rate}")
    assert trials[1]["score"] == pytest.approx(alone["validation_loss"], rel=1e-6)


@pytest.mark.parametrize("damage", [truncate, overwrite])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_tokenizer_is_named(shell, whole, tmp_path, name, damage):
    run = shutil.copytree(whole["run_dir"], tmp_path / "run")
    damage(run / "tokenizer" / name)
    with pytest.raises(meshrun.InputError, match=name):
        meshrun.evaluate(run, "notes", workspace=meshrun.Workspace(shell.root))
