import keras
import numpy as np
import optax
import pytest

from meshrun.config.optimizer import KINDS
from meshrun.engines.interface import Clock, Shards
from meshrun.models.interface import PlainVariable
from meshrun.training.optimizers import Numbers, Optimizer
from meshrun.training.schedule import rate_factor

pytestmark = pytest.mark.usefixtures("mesh_of_eight")
SHAPES = {"conv": (3, 2, 2, 5), "embedding": (6, 3), "tall": (9, 4), "scale": (7,), "bias": (2, 3)}
RANDOM = np.random.default_rng(0)
START, *GRADIENTS = (
    {path: RANDOM.normal(size=shape).astype("float32") * size for path, shape in SHAPES.items()}
    for size in (1, 1, 0.1, 2, 0.01, 1)
)
MATRICES = {path: path in ("conv", "embedding", "tall") for path in SHAPES}


def ours(name, output_axis=-1, **keys):
    """The last weights, and each step's norm."""
    section = KINDS["optimizer"][name](name=name, **{"learning_rate": 0.1, **keys})
    settings, variables = section.model_dump(), [PlainVariable(*each) for each in SHAPES.items()]
    optimizer, weights, norms = Optimizer(settings, variables, output_axis), [*START.values()], []
    slots = [np.zeros_like(weight) for weight in weights for _ in range(section.slots)]
    for done, gradients in enumerate(GRADIENTS):
        clock = Clock(np.int32(done), Numbers.packed(settings))
        weights, slots, norm = optimizer.update(
            weights, [*gradients.values()], slots, clock, Shards()
        )
        norms.append(norm)
    assert len(slots) == section.slots * len(SHAPES)
    return dict(zip(SHAPES, weights, strict=True)), norms


def in_optax(transformation):
    weights, state = START, transformation.init(START)
    for gradients in GRADIENTS:
        changes, state = transformation.update(gradients, state, weights)
        weights = optax.apply_updates(weights, changes)
    return weights


def assert_equal(weights, expected, paths=SHAPES):
    for path in paths:
        np.testing.assert_allclose(weights[path], expected[path], atol=1e-5, err_msg=path)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9, "weight_decay": 0.1}),
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("rmsprop", {"rho": 0.8, "epsilon": 0.01}),
        ("rmsprop", {"momentum": 0.5}),
        ("adam", {"beta_1": 0.8, "epsilon": 0.01}),
        ("adam", {"beta_1": 0.0}),
        ("adamw", {"weight_decay": 0.5}),
    ],
)
def test_they_take_the_steps_that_keras_takes(name, keys):
    theirs = keras.Variable(START["scale"])
    optimizer = keras.optimizers.get({"class_name": name, "config": {"learning_rate": 0.1, **keys}})
    for gradients in GRADIENTS:
        optimizer.apply([gradients["scale"]], [theirs])
    np.testing.assert_allclose(ours(name, **keys)[0]["scale"], theirs, atol=1e-6)


def test_coupled_decay_passes_through_the_momentum_and_may_leave_out_all_but_matrices():
    weights, _ = ours("sgd", momentum=0.9, weight_decay=0.2, coupled_decay=True, decay="matrices")
    decay = optax.add_decayed_weights(0.2, MATRICES)
    assert_equal(weights, in_optax(optax.chain(decay, optax.sgd(0.1, 0.9))))


def test_clipping_is_by_the_norm_of_the_whole_gradient():
    weights, norms = ours("sgd", clip_norm=2)
    np.testing.assert_allclose(norms, list(map(optax.tree.norm, GRADIENTS)), rtol=1e-6)
    assert min(norms) < 2 < max(norms)
    assert_equal(weights, in_optax(optax.chain(optax.clip_by_global_norm(2), optax.sgd(0.1))))


def test_the_first_matching_factor_scales_the_rate_and_so_the_decay():
    factors = [{"match": "^tall", "factor": 0}, {"match": "tall|conv", "factor": 0.3}]
    weights, _ = ours("adamw", weight_decay=0.5, epsilon=1e-12, learning_rate_factors=factors)
    rates = dict.fromkeys(SHAPES, 0.1) | {"tall": 0, "conv": 0.03}
    each = {path: optax.adamw(rate, eps=1e-12, weight_decay=0.5) for path, rate in rates.items()}
    assert_equal(weights, in_optax(optax.partition(each, {path: path for path in SHAPES})))


def test_muon_takes_optaxs_steps_and_leaves_vectors_and_embeddings_to_adamw():
    """Optax's Nesterov momentum is not PyTorch's, which the next test compares with."""
    weights, _ = ours("muon", nesterov=False, weight_decay=0.2, epsilon=1e-12)
    axes = optax.contrib.MuonDimensionNumbers
    chosen = dict.fromkeys(SHAPES) | {"conv": axes((0, 1, 2), 3), "tall": axes(0, 1)}
    shared = {"weight_decay": 0.2, "adam_weight_decay": 0.2, "eps": 1e-12, "nesterov": False}
    muon = optax.contrib.muon(
        0.1, consistent_rms=0.2, muon_weight_dimension_numbers=chosen, **shared
    )
    assert_equal(weights, in_optax(muon))


@pytest.mark.heavy
def test_muon_with_clipping_takes_pytorchs_steps(monkeypatch):
    import torch

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # it then stays in float32

    def flat(value, path):
        return torch.tensor(value.reshape(len(value), -1) if MATRICES[path] else value)

    theirs = {path: torch.nn.Parameter(flat(value, path)) for path, value in START.items()}
    matrices = [theirs[path] for path in SHAPES if MATRICES[path]]
    muon = torch.optim.Muon(matrices, 0.1, 0.2, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([theirs["scale"], theirs["bias"]], 0.1, eps=1e-12, weight_decay=0)
    for gradients in GRADIENTS:
        for path, gradient in gradients.items():
            theirs[path].grad = flat(gradient, path)
        torch.nn.utils.clip_grad_norm_(theirs.values(), 2)
        muon.step()
        adamw.step()
    keys = {"weight_decay": 0.2, "decay": "matrices", "epsilon": 1e-12, "clip_norm": 2}
    weights, _ = ours("muon", output_axis=0, exclude=None, **keys)
    assert_equal(weights, {p: x.detach().reshape(SHAPES[p]) for p, x in theirs.items()})


@pytest.mark.parametrize(
    ("keys", "theirs"),
    [
        ({"name": "cosine"}, optax.cosine_decay_schedule(1, 20, alpha=0.1)),
        ({"name": "one_cycle", "warmup": 0}, optax.linear_schedule(1, 0.1, 20)),
        ({"name": "exponential", "decay": 0.3}, optax.exponential_decay(1, 5, 0.3, end_value=0.1)),
        (
            {"name": "cosine", "warmup": 0.2},
            optax.warmup_cosine_decay_schedule(1 / 5, 1, 4, 20, end_value=0.1),
        ),
    ],
)
def test_a_schedule_with_a_floor_is_optaxs(keys, theirs):
    schedule = KINDS["schedule"][keys["name"]](**keys, floor=0.1).model_dump()
    factors = [rate_factor(schedule, done, 5, 20) for done in range(20)]
    assert factors == pytest.approx([float(theirs(done)) for done in range(20)], rel=1e-5)
