import re
from dataclasses import replace

import pytest

import meshrun
from meshrun.hardware.devices import Device
from meshrun.hardware.machine import EngineSupport, Hardware
from meshrun.planning.plans import with_profile
from meshrun.studies import matrix

CPU = Device("cpu", "CPU", 2**34, 2)
ON_CPU = EngineSupport("1", ["cpu"], {})
LAPTOP = Hardware([CPU], dict.fromkeys(["jax", "tensorflow", "torch", "torch_xla"], ON_CPU))


@pytest.fixture(scope="module")
def cells(new_workspace):
    workspace = meshrun.Workspace(new_workspace(params=None).root)

    def cells(experiment, hardware=LAPTOP, overrides=(), **choice):
        job = meshrun.load(experiment, overrides, workspace)
        return matrix.cells(
            job.varied(matrix.forced(job, hardware)), hardware, matrix.Choice(**choice)
        )

    return cells


def test_the_matrix_has_every_plan_that_an_engine_has(cells):
    reference, *others = cells("mnist-sharded")
    assert (reference.plan.devices, reference.job.config.rewrites) == (1, False)
    found = {cell.name: cell for cell in others}
    expected = {
        f"{engine}, {count} cpu, {plan}"
        for engine in LAPTOP.engines
        for count in (1, 2, 4, 8)
        for plan in (["data", "2d", "fsdp"] if count > 1 and engine != "tensorflow" else ["data"])
    }
    expected -= {f"torch, {count} cpu, 2d" for count in (2, 4, 8)}
    own = {"jax, 8 cpu, own", "torch_xla, 8 cpu, own"}
    expected |= {
        f"{name}, 2 processes" for name in expected if re.match("(jax|tensorflow|torch), 2", name)
    }
    assert {name for name, cell in found.items() if not cell.repeats} == expected | own
    assert sum(bool(cell.repeats) for cell in found.values()) == 4
    for name, cell in found.items():
        assert all(v.replicated for v in cell.plan.variables) == (", data" in name)
    assert found["jax, 8 cpu, 2d"].plan.mesh == {"data": 2, "model": 4}


@pytest.mark.heavy
@pytest.mark.full
def test_text_is_also_accumulated_and_gpt_split_as_its_variant_says(new_workspace):
    shell = new_workspace(params=None)
    (shell.root / "play.txt").write_text("to be or not to be\n" * 500)
    shell.edit("{source: shakespeare, validation: 0.002}", "{source: text, path: play.txt}")
    job = meshrun.load("shakespeare", ["model.layers=1"], meshrun.Workspace(shell.root))
    job = with_profile(job)[0]
    choice = matrix.Choice(engines=["jax", "torch"], devices=[1, 4])
    found = matrix.cells(job.varied(matrix.forced(job, LAPTOP)), LAPTOP, choice)
    plans = {cell.name: cell.plan for cell in found}
    assert {plan.batch_size for plan in plans.values()} == {12}
    assert [plans[f"torch, {n} cpu, accumulate"].accumulate for n in (1, 4)] == [2, 3]
    assert plans["jax, 4 cpu, tensor-parallel"].mesh == {"data": 2, "model": 2}
    assert "torch, 4 cpu, tensor-parallel" not in plans


def test_every_cell_has_the_same_batch_optimizer_and_precision(cells):
    found = cells("mnist-tpu", overrides=["devices=2"])
    assert found[0].name == "tensorflow, 1 cpu, reference"
    assert {cell.plan.batch_size for cell in found} == {128}
    for config in (cell.job.config for cell in found):
        assert (config.optimizer.name, config.optimizer.momentum) == ("sgd", 0.9)
        assert (config.matmul_precision, config.stop_at_step) == ("highest", 20)


def test_cells_take_the_gpus_that_are_there_and_virtual_devices_beyond(cells):
    engines = LAPTOP.engines | {"jax": replace(ON_CPU, usable=["gpu", "cpu"])}
    hardware = Hardware([*[Device("gpu", "GPU", 2**34)] * 2, CPU], engines)
    found = cells("mnist-sharded", hardware, engines=["jax"], plans=["data"])
    assert [cell.plan.accelerator for cell in found] == ["gpu"] * 3 + ["cpu"] * 3


def test_what_cannot_run_is_shown_and_is_an_error_if_it_was_asked_for(cells):
    absent = EngineSupport(None, [], {}, "is not installed")
    hardware = replace(LAPTOP, engines=LAPTOP.engines | {"tensorflow": absent})
    found = cells("mnist-tpu", hardware, devices=[3, 2], plans=["data"])
    assert found[0].name == "jax, 1 cpu, reference"
    assert "not installed" in found[1].obstacle
    assert "cannot be split 3 ways" in found[2].obstacle
    with pytest.raises(meshrun.InputError, match="tensorflow is not installed"):
        cells("mnist-tpu", hardware, engines=["tensorflow"])


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"engines": ["tensorflow"], "plans": ["fsdp"]}, "jax and torch_xla can"),
        ({"devices": [5], "plans": ["data", "fsdp"]}, "cannot be split 5 ways"),
        ({"plans": ["accumulate"]}, "accumulate is for text"),
        ({"devices": [1], "plans": ["fsdp"]}, "the only plan is data"),
    ],
)
def test_a_choice_of_which_nothing_runs_is_no_agreement(cells, choice, message):
    with pytest.raises(meshrun.InputError, match=message):
        cells("mnist-sharded", **choice)
