"""Steps, validations, clipping, Muon and the average: together, and against Optax."""

import sys
from itertools import count, islice

import jax
import keras
import numpy as np
import optax
import pytest

import meshrun
from meshrun.engines import ENGINES
from meshrun.formats import checkpoints
from meshrun.formats.checkpoints import Checkpoint
from meshrun.training.batches import Epoch
from tests.training import recipe, toy
from tests.training.in_process import train_here
from tests.workspaces import PARAMS, REPOSITORY, Shell, events

pytestmark = pytest.mark.usefixtures("mesh_of_eight")


@jax.jit
@jax.value_and_grad
def loss_and_gradient(weights, data):
    squares = (recipe.forward(jax.numpy, weights, data["x"]) - data["y"]) ** 2
    return (squares * data["mask"]).sum() / data["mask"].sum()


def in_optax(settings):
    """Each step's loss, norm and averaged weights."""
    keys = settings.optimizer
    rate = optax.cosine_decay_schedule(keys["learning_rate"], settings.steps, alpha=0.2)
    decay = {"weight_decay": keys["weight_decay"], "eps": 1e-12}
    muon = optax.contrib.muon(
        rate, beta=keys["momentum"], nesterov=False, consistent_rms=0.2, **decay
    )
    each = {
        "hidden/kernel": muon,
        "hidden/bias": optax.adam(rate, b2=0.99, eps=1e-12),
        "last/kernel": optax.adamw(lambda done: rate(done) / 2, b2=0.99, **decay),
        "last/bias": optax.adam(lambda done: rate(done) / 2, b2=0.99, eps=1e-12),
    }
    optimizer = optax.chain(
        optax.clip_by_global_norm(keys["clip_norm"]), optax.partition(each, {p: p for p in each})
    )
    weights, average, update = recipe.START, optax.ema(settings.average), jax.jit(optimizer.update)
    state, averaging = optimizer.init(weights), average.init(weights)
    epochs = (Epoch(toy.TRAIN, toy.BATCH, 0, number) for number in count(1))
    for batch in islice((e.batch(step) for e in epochs for step in e.steps), settings.steps):
        loss, gradient = loss_and_gradient(weights, batch)
        changes, state = update(gradient, state, weights)
        weights = optax.apply_updates(weights, changes)
        averaged, averaging = average.update(weights, averaging)
        yield float(loss), float(optax.tree.norm(gradient)), averaged


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ENGINES)
def test_the_whole_recipe_follows_optax_when_sharded_and_with_a_step_compiled_before(
    tmp_path, engine
):
    env = {"KERAS_BACKEND": ENGINES[engine].keras_backend, **ENGINES[engine].environment}
    Shell(REPOSITORY, **env).run(sys.executable, "-m", recipe.__name__, engine, tmp_path)

    for name, settings, validated in [
        ("first", recipe.FIRST, [4, 8, 12, 13]),
        ("second", recipe.SECOND, [4, 7]),
    ]:
        losses, norms, averages = zip(*in_optax(settings), strict=True)
        assert min(norms) < settings.optimizer["clip_norm"] < max(norms)
        steps, validations = events(tmp_path / name, "step"), events(tmp_path / name, "epoch")
        assert [each["loss"] for each in steps] == pytest.approx(losses, rel=1e-4)
        assert [each["gradient_norm"] for each in steps] == pytest.approx(norms, rel=1e-4)
        assert [each["epoch"] for each in steps] == [1 + at // 5 for at in range(settings.steps)]
        assert [each["step"] for each in validations] == validated
        expected = [loss_and_gradient(averages[at - 1], toy.VALIDATION)[0] for at in validated]
        np.testing.assert_allclose([x["validation_loss"] for x in validations], expected, 1e-4)
        for path, saved in np.load(tmp_path / name / "weights.npz").items():
            np.testing.assert_allclose(saved, averages[-1][path], atol=1e-4)
        assert events(tmp_path / name, "compiled")[0].get("reused", False) == (name == "second")


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipe")
    (root / "params.yaml").write_text(PARAMS)
    workspace = meshrun.Workspace(root)
    data = meshrun.prepare(meshrun.load_dataset("shapes", workspace))

    def train(*overrides, checkpoint=None):
        job = meshrun.load("tiny", ["devices=1", *overrides], workspace)
        return train_here(job, data, tmp_path_factory.mktemp("run"), checkpoint=checkpoint)

    return train


def saved_at(folder, step):
    return Checkpoint(checkpoints.path_of(folder / "checkpoints", step))


def test_steps_that_fill_two_epochs_are_those_epochs_however_often_they_are_validated(train):
    ends = [
        events(train("schedule=cosine", *length), "trained")[0]
        for length in (["epochs=2"], ["steps=14", "validate_every=3"])
    ]
    assert ends[0]["weights_sha256"] == ends[1]["weights_sha256"]
    assert [(end["epochs"], end["kept_step"]) for end in ends] == [(2, 14)] * 2


def test_early_stopping_and_keep_count_validations(train):
    keys = "steps=100", "validate_every=2", "average=0.5", "optimizer.learning_rate=0.3"
    folder = train(*keys, "early_stopping=3")
    (end,), validations = events(folder, "trained"), events(folder, "epoch")
    best = min(validations, key=lambda each: each["validation_loss"])
    assert end["stopped_early"] and end["steps"] == best["step"] + 6 < 100
    assert (end["kept_step"], end["kept_epoch"]) == (best["step"], best["epoch"])
    shorter = events(train(*keys, f"stop_at_step={best['step']}"), "trained")[0]
    assert shorter["weights_sha256"] == end["weights_sha256"]


def test_the_average_has_the_running_statistics_too_and_goes_on_from_a_checkpoint(train):
    keys = "average=0.5", "checkpoint_every=1", "validate_every=2"
    folder = train(*keys, "steps=3")
    saved = keras.saving.load_model(folder / "model.keras")
    paths = [variable.path for variable in saved.weights]
    assert any("moving_mean" in path for path in paths)
    for path, value in zip(paths, saved.get_weights(), strict=True):
        live = [np.asarray(saved_at(folder, step)[f"weights/{path}"]) for step in (1, 2, 3)]
        np.testing.assert_allclose(value, (live[0] + 2 * live[1] + 4 * live[2]) / 7, atol=1e-6)

    whole, resumed = (train(*keys, "steps=9", checkpoint=x) for x in (None, saved_at(folder, 3)))
    for kind, key in [("trained", "weights_sha256"), ("epoch", "train_loss")]:
        ours, theirs = ([event[key] for event in events(each, kind)] for each in (resumed, whole))
        assert ours == theirs[-len(ours) :]
    assert [each["step"] for each in events(resumed, "epoch")] == [4, 6, 8, 9]
