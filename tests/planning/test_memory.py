"""The estimate of a device's peak, `sharding: auto`, and the refusal of a plan that cannot fit."""

import re
import resource

import pytest

import meshrun
from meshrun.errors import InputError
from meshrun.planning.plans import check_and_warn, plan_job, preview, with_profile
from meshrun.sharding.plan import Plan
from tests.studies.test_tuning import machine
from tests.training import texts

MODEL = {"name": "gpt", "layers": 4, "heads": 16, "width": 4096}
WEIGHTS = 4 * 4 * 12 * 4096**2  # bytes, of the blocks' matrices
GB = 10**9


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    workspace = meshrun.Workspace(texts.write(tmp_path_factory.mktemp("large")))
    keys = {"model": MODEL, "devices": 4, "batch_size": 128, "optimizer": {"name": "adamw"}}
    return lambda **more: with_profile(meshrun.load("gpt", keys | more, workspace))[0]


def planned(job, gpus=4):
    return plan_job(job, machine(gpus=gpus))


def test_the_peak_is_its_parts_and_each_key_shrinks_its_own(load):
    whole = planned(load()).plan
    document = whole.to_json()
    assert document["peak_bytes_per_device"] == sum(document["memory"].values())
    assert Plan.from_json(document).memory == whole.memory
    for part, copies in [("weights", 1), ("optimizer", 2)]:
        assert whole.memory[part] == pytest.approx(copies * WEIGHTS, rel=0.01)
    split = planned(load(sharding="fsdp")).plan.memory
    assert split["optimizer"] == whole.memory["optimizer"] // 4
    assert WEIGHTS / 4 < split["weights"] < WEIGHTS / 2  # with one block's, whole
    assert planned(load(remat=True)).plan.memory["activations"] < split["activations"] / 2
    halved = planned(load(accumulate=2)).plan.memory
    assert halved["activations"] == pytest.approx(whole.memory["activations"] / 2)
    assert halved["gradients"] > 1.5 * whole.memory["gradients"]


def test_merged_adapters_are_a_second_copy_of_their_weights(load):
    adapted = planned(load(model=MODEL | {"lora": {"rank": 2, "match": "_(in|out)/"}})).plan.memory
    assert adapted["weights"] == pytest.approx(2 * WEIGHTS, rel=0.01)
    assert adapted["gradients"] < WEIGHTS / 10


def test_attentions_scores_count_where_no_fused_kernel_is_taken(load):
    keys = {"precision": "bfloat16", "packing": True, "batch_size": 8}
    fused, plain = (
        planned(load(**keys, engine=engine)).plan.memory["activations"]
        for engine in ("jax", "tensorflow")
    )
    assert fused < plain


@pytest.mark.parametrize(
    ("keys", "sharding", "reason"),
    [
        ({}, [], "replicated, which is fastest.* has 17.2 GB"),
        ({"device_memory": "10GB"}, "fsdp", "fsdp, which needs .* Replicated, .* has 10.0 GB"),
        ({"device_memory": "10GB", "engine": "tensorflow"}, [], "tensorflow cannot split"),
    ],
)
def test_auto_shards_only_what_would_not_fit_and_says_why(load, keys, sharding, reason):
    job, _, plan = planned(load(sharding="auto", **keys))
    assert (job.config.sharding, job.asked.sharding) == (sharding, "auto")
    assert re.search(reason, plan.reason)
    assert plan.reason in str(plan)
    assert plan == planned(load(**keys, sharding=sharding)).plan


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"device_memory": "10GB"}, "sharding=fsdp"),
        ({"device_memory": "3GB"}, "devices="),
        ({"device_memory": "10GB", "engine": "tensorflow"}, "engine=jax"),
    ],
)
def test_a_refusal_names_settings_that_do_fit(load, keys, remedy):
    with pytest.raises(InputError, match="will not fit") as refusal:
        check_and_warn(planned(load(**keys)))
    assert remedy in str(refusal.value)
    job = load(**keys)
    changed = meshrun.load("gpt", job.overrides, job.workspace).varied(
        meshrun.config.overrides.as_mapping(re.findall(r"--set ([^\s,]+)", str(refusal.value)))
    )
    plan, warnings = preview(changed, machine(gpus=4))
    assert plan.peak_bytes_per_device <= job.config.device_bytes
    assert not [each for each in warnings if "will not fit" in each]


def test_a_limit_on_a_process_counts_and_is_shared_by_its_devices(load, monkeypatch):
    job, hardware = load(sharding="fsdp", batch_size=4), machine()
    hardware.devices[0] = meshrun.hardware.devices.Device("cpu", "C", 100 * GB, 4)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (8 * GB, 8 * GB))
    with pytest.raises(InputError, match=r"a process is limited to 8\.0 GB, or 2\.0 GB for each"):
        check_and_warn(plan_job(job, hardware))
    check_and_warn(plan_job(job.varied({"processes": 4}), hardware))


@pytest.mark.parametrize("value", [16, "lots", "0GB", True])
def test_device_memory_is_a_size(load, value):
    with pytest.raises(InputError, match="device_memory: should be a size, such as 16GB"):
        load(device_memory=value)
