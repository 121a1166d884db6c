"""transformers' families of text give PyTorch's outputs and gradients, however they are padded."""

import numpy as np
import pytest

from benchmarks.models import comparison
from meshrun.models.torch.graph.stored import ModuleFile
from tests.models.traced import process

pytestmark = [pytest.mark.heavy, pytest.mark.full]
DECODERS, ENCODERS = ("gpt2", "llama", "qwen2", "qwen3"), ("bert", "roberta", "distilbert")
MODELS = [
    *([f"{family}-causal_lm", family in ("gpt2", "qwen3")] for family in DECODERS),
    *([f"{family}-masked_lm"] for family in ENCODERS),
    *([f"{family}-classification"] for family in ("gpt2", "llama", *ENCODERS)),
]


def written(tmp_path_factory, *calls):
    process.need("transformers")
    process.write("texts", folder := tmp_path_factory.mktemp("texts"), *calls)
    return sorted(folder.glob("*.npz"))


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return written(tmp_path_factory, *MODELS)


@pytest.fixture(scope="module")
def dropping(tmp_path_factory):
    return written(tmp_path_factory, ["dropping"])


@pytest.mark.parametrize(
    ("engine", "devices"), [("jax", "2x2"), ("tensorflow", 2), ("torch", 2), ("torch_xla", "2x2")]
)
def test_every_family_follows_pytorch(families, engine, devices):
    process.need(engine)
    comparison.replay(engine, families, devices)
    errors = {file.stem: comparison.errors(file, engine) for file in families}
    assert {(x, name) for x in errors for name, e in errors[x].items() if e.share > 1} == set()


def test_padded_rows_may_be_cut_and_packed_ones_need_no_mask(families):
    for file in families:
        pairs, is_packed = ModuleFile(file).graphs_by_length(), "packed" in file.stem
        assert list(pairs) == ([32] if is_packed else [16, 32])
        calls = [x["args"] for x in pairs[32]["training"]["nodes"] if "attention" in x["op"]]
        assert [(args[3] is None, args[5]) for args in calls] == [(is_packed, is_packed)] * 2


def test_dropout_does_not_depend_on_the_padding_or_the_engine(dropping):
    short, long = dropping
    comparison.replay("jax", [short, long])
    comparison.replay("torch", [short], 2)
    expected = comparison.results_of(long, "jax")
    assert not np.allclose(expected["output:training"], expected["output:inference"], atol=0.1)
    for engine in ("jax", "torch"):
        apart = comparison.distances(comparison.results_of(short, engine), expected)
        assert max(apart.values()) < 1e-4
