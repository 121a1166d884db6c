"""The loop on text, in this process, with the built-in gpt."""

import functools

import keras
import numpy as np
import pytest
from scipy.special import log_softmax

import meshrun
from meshrun.data.sources.source import Profile
from meshrun.formats.text_task import PADDING, TextTask
from meshrun.models.keras import factory
from meshrun.training.batches import Epoch
from tests.training import texts
from tests.training.in_process import train_here
from tests.workspaces import events

heavy, full = pytest.mark.heavy, pytest.mark.full
PLAIN = "rewrites=false"  # one batch, padded to the context
SPLIT = "sharding=[{match: _in/kernel, spec: [null, model]}, {match: _out/k, spec: [model, null]}]"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, mesh_of_eight):
    return meshrun.Workspace(texts.write(tmp_path_factory.mktemp("text")))


@pytest.fixture(scope="module")
def data(workspace):
    return meshrun.prepare(meshrun.load_dataset("notes", workspace))


@pytest.fixture(scope="module")
def train(workspace, data, tmp_path_factory):
    @functools.cache
    def train(*overrides):
        job = meshrun.load("gpt", overrides, workspace)
        return train_here(job, data, tmp_path_factory.mktemp("run"))

    return train


def figures(folder):
    steps = [x for step in events(folder, "step") for x in (step["loss"], step["gradient_norm"])]
    last = events(folder, "epoch")[-1]
    return [*steps, last["validation_loss"], *np.ravel(last["first_outputs"])]


@heavy
def test_the_loss_is_the_sum_over_the_batch_divided_by_its_target_tokens(train, workspace, data):
    """Plain Keras gives the logits. The devices' and the microbatches' rows differ in length."""
    changes = "model.dropout=0", "devices=2", "accumulate=2", "optimizer.learning_rate=1e-12"
    folder = train(*changes, "steps=1", PLAIN)
    text = meshrun.load("gpt", changes, workspace).knowing(Profile.of(data)).text
    rows = Epoch({"rows": text.tokens.rows("train", 32)}, 16, 0, 1).batch(1)["rows"]
    logs = log_softmax(keras.saving.load_model(folder / "model.keras")(rows[:, :-1]), axis=-1)
    counted = rows[:, 1:] != PADDING
    losses = -np.take_along_axis(logs, rows[:, 1:, None], -1)[..., 0] * counted
    right = losses.sum() / counted.sum()
    mean_of_means = np.mean(losses.reshape(4, -1).sum(1) / counted.reshape(4, -1).sum(1))
    assert events(folder, "step")[0]["loss"] == pytest.approx(right, rel=1e-6)
    assert mean_of_means != pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize(
    "objective",
    [
        pytest.param("causal_lm", marks=heavy),
        pytest.param("masked_lm", marks=full),
        pytest.param("classification", marks=full),
    ],
)
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param((), id="microbatches by length"),
        pytest.param(("devices=4", "accumulate=2", "sharding=fsdp", PLAIN), id="fsdp, accumulated"),
        pytest.param(("devices=4", "mesh={data: 2, model: 2}", SPLIT), id="by tensor", marks=full),
        pytest.param(("devices=2", "accumulate=4"), id="accumulated by length", marks=full),
        pytest.param(("context=64", PLAIN), id="more padding", marks=full),
    ],
)
def test_rows_of_unequal_length_give_one_answer(train, objective, changes):
    """With dropout and clipping on."""
    whole, other = train(f"objective={objective}", PLAIN), train(f"objective={objective}", *changes)
    assert figures(other) == pytest.approx(figures(whole), rel=2e-5, abs=2e-5)


@full
def test_tokens_a_second_count_no_padding(train, data):
    trained = events(train("objective=classification"), "trained")[-1]
    letters = np.mean([len(text) for text in data.texts("train")])
    assert trained["tokens_per_second"] == pytest.approx(trained["images_per_second"] * letters)


def test_under_lora_a_classifiers_new_head_trains():
    task = TextTask.from_json({"objective": "classification", "context": 8, "vocabulary": 9})
    model = {"name": "gpt", "layers": 1, "width": 8, "lora": {"rank": 2, "match": "mlp_in"}}
    variables = factory.describe(model, [8], 3, task)["variables"]
    adapters = [f"block_0_mlp_in/kernel.lora_{each}" for each in "AB"]
    trained = [each["path"] for each in variables if each["trainable"]]
    assert trained == ["logits/kernel", "logits/bias", *adapters]


@full
def test_lora_trains_on_a_keras_model_and_alike_with_remat(train):
    lora = "model.lora={rank: 2, match: mlp_in}", PLAIN
    assert figures(train(*lora, "remat=true")) == pytest.approx(figures(train(*lora)), abs=2e-5)
