"""Recomputing, gathering by block and logits in parts change no answer."""

import sys

import pytest

from meshrun.engines import ENGINES
from meshrun.models.blocks import Operation, cut
from tests.engines import blocks
from tests.workspaces import Shell

heavy, full = pytest.mark.heavy, pytest.mark.full


@heavy
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "cases",
    ["gpt", pytest.param("convolutions subclassed recurrent", marks=full)],
    ids=["gpt", "others"],
)
def test_steps_by_block_are_those_of_the_whole_model(tmp_path, engine, cases):
    env = {"KERAS_BACKEND": ENGINES[engine].keras_backend, **ENGINES[engine].environment}
    Shell(tmp_path, **env).run(sys.executable, "-P", blocks.__file__, engine, ".", *cases.split())


@heavy
@full
def test_a_second_run_on_jax_does_not_deadlock_on_the_first_ones_cache(tmp_path):
    for _ in range(2):
        Shell(tmp_path).run(sys.executable, "-P", blocks.__file__, "jax", ".", "recurrent")


def test_a_residual_network_is_cut_after_each_sum_though_a_mask_lives_throughout():
    operations = [Operation(["ids"], {"mask": 99}, False, False)]
    operations += [Operation(["ids"], {(0, "sum"): 8}, True, True)]
    for n in range(3):
        operations += [
            Operation([(n, "sum"), "mask"], {(n, "wide"): 32}, True, True),
            Operation([(n, "wide")], {(n, "narrow"): 8}, True, True),
            Operation([(n, "sum"), (n, "narrow")], {(n + 1, "sum"): 8}, False, False),
        ]
    assert cut(operations, ["ids"]) == [range(5), range(5, 8), range(8, 11)]
