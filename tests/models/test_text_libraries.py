"""Building and tracing models of text: transformers', and the user's own."""

import json
import sys

import numpy as np
import pytest

from meshrun.errors import InputError
from meshrun.models import freezing, own
from meshrun.models.torch.graph.stored import ModuleFile
from tests import published

pytestmark = pytest.mark.heavy
full = pytest.mark.full
OWN = """\
import torch
from torch import nn

class Words(nn.Module):
    def __init__(self, outputs, how):
        super().__init__()
        self.how, self.embedding, self.head = how, nn.Embedding(50, 8), nn.Linear(8, outputs)
        self.register_buffer("seen", torch.zeros(()))
        nn.init.zeros_(self.head.weight)

    def forward(self, ids, attention_mask):
        assert ids.dtype == torch.int64
        x, mask = self.embedding(ids), attention_mask[..., None]
        if self.how == "ahead":
            return self.head(x + x.roll(-1, 1))
        if self.how == "unmasked":
            return self.head(x.mean(1))
        if self.how == "counting" and self.training:
            self.seen += 1
        if self.how == "merged":
            x = nn.functional.dropout(x.transpose(1, 2).flatten(1), 0.5, self.training)
            x = x.view(len(ids), 8, -1).transpose(1, 2)
        if self.how == "branching":
            x = x.abs() if ids.shape[1] > 20 else (x * x).sqrt()
        if self.how == "fixed":
            x = x + torch.zeros(32, 8)
        return self.head((x * mask).sum(1) / mask.sum(1))

def build(input_shape, num_classes, how):
    assert input_shape == (32,)
    return Words(num_classes, how)
"""


@pytest.fixture(autouse=True)
def families(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from benchmarks.models import text_families

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(own, "folder", tmp_path)
    yield text_families
    sys.modules.pop("words", None)


@pytest.fixture
def request_for(families, tmp_path):
    """A published model, or with `how` one's own; the shape, the outputs, the seed and the task."""

    def request(family, objective, saved_for=None, task={}, **keys):  # noqa: B006
        text = families.task(objective, **{"is_models_own": "weights" not in keys} | task)
        if family:
            published.text_model(tmp_path / family, family, saved_for or objective)
        else:
            (tmp_path / "words.py").write_text(OWN)
        model = {"name": "transformers", "id": family} if family else {"name": "words:build"}
        outputs = text.vocabulary if text.is_language_model else 3
        return model | keys, [text.context], outputs, 0, text

    return request


@pytest.fixture
def build(request_for):
    from meshrun.models.torch import building

    return lambda *args, **keys: building.build(*request_for(*args, **keys))


@pytest.fixture
def export(request_for, tmp_path):
    from meshrun.models.torch import exporting

    def export(*args, **keys):
        *request, text = request_for(*args, **keys)
        return exporting.export(*request, tmp_path / "cache", "code", text.to_json())

    return export


@pytest.mark.parametrize(
    ("family", "objective", "keys", "message"),
    [
        ("gpt2", "masked_lm", {"saved_for": "causal_lm"}, "no masked language model of gpt2"),
        ("bert", "causal_lm", {"saved_for": "masked_lm"}, "tokens after it.* It is an encoder"),
        ("gpt2", "causal_lm", {"task": {"vocabulary": 51}}, "51 tokens, and gpt2 has .* for 50"),
        ("gpt2", "causal_lm", {"task": {"context": 65}}, "beyond the 64 .* n_positions in its"),
        ("roberta", "masked_lm", {"task": {"context": 63}}, "beyond the 62 tokens"),
        (None, "causal_lm", {"how": "ahead"}, "tokens after it.* is_causal"),
        (None, "masked_lm", {"how": "mean"}, r"gives the shape \(2, 50\), .* \(2, 32, 50\)"),
        (None, "classification", {"how": "ahead"}, r"should give \(2, 3\)"),
    ],
)
def test_a_model_that_does_not_fit_the_task_is_refused(export, family, objective, keys, message):
    with pytest.raises(InputError, match=message):
        export(family, objective, **keys)


@pytest.mark.parametrize("family", ["llama", "roberta"])
def test_from_the_seed_the_ids_are_the_tokenizers_and_every_token_has_an_embedding(build, family):
    task = {"vocabulary": 258, "pad_id": 256, "end_id": 256, "context": 62}
    built = build(family, "classification", task=task, weights="none", config={"bos_token_id": 7})
    keys = "vocab_size", "pad_token_id", "eos_token_id", "bos_token_id"
    assert [built.config[key] for key in keys] == [258, 256, 256, 7]
    assert built.config["use_cache"] and not built.module.config.use_cache
    embedding = built.module.get_input_embeddings()
    assert embedding.padding_idx is None and embedding.weight.abs().sum(1).min() > 0


def test_a_decoder_classifies_at_the_last_token_where_it_pads_with_the_end_token(build, families):
    import torch

    from meshrun.models.torch import text_trials

    built = build("gpt2", "classification", saved_for="causal_lm")
    assert (built.head, built.config["pad_token_id"]) == (["score"], 2)
    wrapper = text_trials.wrapped(built, families.task("classification"))
    alone = built.module.score(built.module.transformer(torch.tensor([[5, 2, 9]]))[0])[:, -1]
    assert torch.allclose(wrapper(torch.tensor([[5, 2, 9, -1, -1]])), alone, atol=1e-5)


@pytest.mark.parametrize(
    ("how", "lengths"),
    [
        ("mean", [16, 32]),
        ("unmasked", [32]),
        pytest.param("branching", [16, 32], marks=full),
        *(pytest.param(how, [32], marks=full) for how in ("counting", "merged", "fixed")),
    ],
)
def test_rows_are_cut_only_where_that_changes_nothing(export, how, lengths):
    pairs = ModuleFile(export(None, "classification", how=how)).graphs_by_length()
    assert list(pairs) == lengths
    if how == "branching":
        assert ["abs.default" in json.dumps(pair) for pair in pairs.values()] == [False, True]


def trained(description):
    planned = freezing.with_adapters(
        description["variables"], description["adapted"], description["lora"], 0
    )
    return {each["path"]: each["shape"] for each in planned if each["trainable"]}


@full
def test_with_lora_a_language_model_trains_adapters_in_pefts_shapes(export):
    lora = {"rank": 2, "match": r"h\.0\.attn\.c_attn"}
    assert trained(ModuleFile(export("gpt2", "causal_lm", lora=lora, freeze=True)).description) == {
        "transformer.h.0.attn.c_attn.weight.lora_A": [2, 32],
        "transformer.h.0.attn.c_attn.weight.lora_B": [96, 2],
    }


@full
def test_a_frozen_language_model_trains_its_output_layer_or_its_new_head(export):
    tied = ModuleFile(export("gpt2", "causal_lm", freeze=True)).description
    assert list(trained(tied)) == ["transformer.wte.weight"]
    assert "to which it is tied" in tied["warnings"][0]
    new = ModuleFile(export("bert", "masked_lm", "classification", freeze=True)).description
    assert {path.partition(".")[0] for path in trained(new)} == {"cls"}
    assert new["warnings"] == []


@full
@pytest.mark.parametrize("objective", ["classification", "causal_lm"])
def test_the_server_takes_padded_rows_of_any_width(export, objective):
    import torch
    import transformers

    from meshrun.models.torch.graph.serving import Predictor

    file = export("llama", objective, task={"pad_id": 0})
    predictor, auto = Predictor(file), ModuleFile(file).description["for_export"]["auto_class"]
    module = getattr(transformers, auto).from_pretrained("llama")
    for width, tokens in [(5, 5), (32, 7), (20, 17)]:
        rows = np.where(np.arange(width) < tokens, np.arange(width) + 3, -1)[None]
        expected = module(torch.tensor(rows[:, :tokens])).logits.detach()
        actual = predictor.predict(rows)
        if objective == "causal_lm":
            assert actual.shape == (1, width, 50)
            assert actual[:, :tokens] == pytest.approx(expected.numpy(), abs=1e-4)
        else:
            assert actual == pytest.approx(expected.softmax(1).numpy(), abs=1e-5)
    with pytest.raises(ValueError, match="at most 32 tokens, and got 33"):
        predictor.predict(np.ones((1, 33), "int32"))
