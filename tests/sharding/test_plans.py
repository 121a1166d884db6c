import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshrun import InputError, Workspace, load
from meshrun.config.experiment import Experiment
from meshrun.sharding import mesh, rules, tiles
from meshrun.sharding.plan import Layout, Plan, Variable
from tests.workspaces import REPOSITORY

VARIABLES = [
    Variable("large_k/kernel", [6, 6, 24, 32], 4, True),
    Variable("norm/moving_mean", [32], 4, False),
    Variable("logits/bias", [10], 4, True),
]
WORKLOAD = {
    "devices": 8,
    "mesh": {"data": -1, "model": 4},
    "batch_axes": ["data", "model"],
    "batch_size": 192,
    "sharding": [{"match": "large_k/kernel", "spec": [None, None, None, "model"]}],
}


def plan(accelerator="cpu", available=2, **keys):
    config = Experiment.parse({"dataset": "d", "model": "m", **keys}, "experiment")
    return rules.resolve(
        mesh.layouts(config, accelerator, available), config.sharding, VARIABLES, 2
    )


def test_one_kernel_is_split_four_ways_and_copied_twice():
    resolved = plan(**WORKLOAD)
    assert resolved.mesh == {"data": 2, "model": 4}
    assert [v.shard_shape for v in resolved.variables] == [[6, 6, 24, 8], [32], [10]]
    assert resolved.bytes_per_device == 4 * (3 * 6 * 6 * 24 * 8 + 32 + 3 * 10)
    assert tiles.holders(resolved, resolved.variables[0].spec) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert tiles.holders(resolved, resolved.batch_spec) == [[device] for device in range(8)]
    assert Plan.from_json(resolved.to_json()) == resolved


def test_the_first_matching_rule_wins():
    keep_whole = {"match": "^large", "spec": [None] * 4}
    resolved = plan(**WORKLOAD | {"sharding": [keep_whole, *WORKLOAD["sharding"]]})
    assert resolved.variables[0].replicated


def test_fsdp_splits_the_largest_dimension_that_divides():
    resolved = plan(devices=3, batch_size=6, sharding="fsdp")
    assert [v.shard_shape for v in resolved.variables] == [[6, 6, 8, 32], [32], [10]]


@given(batch=st.integers(1, 600), cores=st.integers(1, 96))
def test_any_batch_works_on_any_number_of_cores(batch, cores):
    resolved = plan(available=cores, batch_size=batch)
    assert resolved.batch_size == batch
    assert resolved.devices == max(n for n in range(1, cores + 1) if batch % n == 0)


@given(cores=st.integers(1, 96))
def test_the_core_count_changes_neither_the_batch_nor_whether_rules_work(cores):
    rule = {"match": "bias", "spec": ["data"]}
    resolved = plan(available=cores, batch_size_per_device=60, sharding=[rule])
    assert resolved.batch_size == 60
    assert resolved.devices == max(n for n in (1, 2, 5, 10) if n <= cores)


def test_accelerators_multiply_the_batch_per_device():
    assert plan("gpu", 4, batch_size_per_device=64).batch_size == 256


def test_auto_gives_a_cpu_the_devices_that_the_mesh_needs():
    assert plan(**WORKLOAD | {"devices": "auto"}).mesh == {"data": 1, "model": 4}


@pytest.mark.parametrize(
    ("accelerator", "available", "devices", "offer"),
    [
        ("cpu", 2, 6, {"data": 3, "model": 2}),
        ("gpu", 2, "auto", {"data": 1, "model": 2}),
        ("gpu", 1, 8, {"data": 1, "model": 1}),
    ],
)
def test_a_mesh_that_does_not_fit_is_offered_one_that_does(accelerator, available, devices, offer):
    with pytest.raises(InputError, match="accelerator=cpu") as caught:
        plan(accelerator, available, **WORKLOAD | {"devices": devices})
    assert str(offer).replace("'", "") in str(caught.value)
    count = offer["data"] * offer["model"]
    assert (
        plan(accelerator, available, **WORKLOAD | {"devices": count, "mesh": offer}).mesh == offer
    )


@pytest.mark.parametrize(
    ("match", "spec", "message"),
    [
        ("larg_k", [None], r"'larg_k'.*matches no variable.*large_k/kernel"),
        ("kernel", ["model"], r"'kernel'.*large_k/kernel.*1 entries.*needs 4"),
        ("bias", ["modle"], r"'bias'.*logits/bias.*Did you mean 'model'"),
        (
            "kernel",
            [None, None, "model", "model"],
            r"'kernel'.*large_k/kernel.*'model' is repeated",
        ),
        ("bias", ["model"], r"logits/bias.*size 10.*4 ways"),
    ],
)
def test_a_bad_rule_is_named_with_its_variable(match, spec, message):
    with pytest.raises(InputError, match=message):
        plan(**WORKLOAD | {"sharding": [{"match": match, "spec": spec}]})


def test_a_batch_that_the_devices_do_not_divide_is_offered_one_that_they_do():
    with pytest.raises(InputError, match="batch_size=104"):
        plan(devices=8, batch_size=100)


def test_a_mesh_may_have_any_rank_and_a_dimension_several_axes():
    rule = {"match": "kernel", "spec": [None, None, "a", ["c", "b"]]}
    keys = {"mesh": {"a": 2, "b": -1, "c": 4}, "batch_axes": ["a", "b"], "sharding": [rule]}
    resolved = plan(devices=16, **keys)
    kernel = resolved.variables[0]
    assert kernel.shard_shape == [6, 6, 12, 4]
    # Device 5 is at a=0, b=1, c=1.
    assert tiles.slices(resolved, kernel.spec, kernel.shape)[5][2:] == np.s_[0:12, 12:16]


@pytest.mark.parametrize(
    ("accelerator", "available", "devices", "batch", "decay"),
    [
        ("cpu", 16, "auto", 64, 0.6),
        ("cpu", 2, 4, 256, 0.7),
        ("gpu", 1, "auto", 64, 0.6),
        ("tpu", 8, "auto", 512, 0.7),
    ],
)
def test_batch_and_decay_follow_the_replicas_and_not_the_cores(
    accelerator, available, devices, batch, decay
):
    config = load("mnist-tpu", {"devices": devices}, Workspace(REPOSITORY)).config
    layout = mesh.layouts(config, accelerator, available)[0]
    assert layout.batch_size == batch
    assert config.schedule.on(mesh.replicas(config, layout)).on(99).decay == decay


def test_the_sketch_of_many_variables_has_a_row_for_each_way_to_split_them():
    layout = Layout("cpu", {"data": 4}, ["data"], 8)
    many = [Variable(f"layer{index}/kernel", [8, 4], 4, True) for index in range(30)]
    rows = tiles.sketch(rules.resolve([layout], "fsdp", many, 0)).splitlines()[1:]
    names = [row.partition("|")[0].strip() for row in rows]
    assert names == ["images and labels", "layer0/kernel and 29 more", "predictions"]
