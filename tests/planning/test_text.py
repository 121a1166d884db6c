"""What planning settles for text, and what it refuses."""

import json
import logging
import subprocess
import sys

import numpy as np
import pytest

from meshrun.config.experiment import Experiment
from meshrun.config.workspace import Workspace
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.errors import InputError
from meshrun.files import remove
from meshrun.planning.text import check_not_text, tokenised
from meshrun.planning.text_models import named_tokenizer
from tests.tiny_tokenizers import like_bert, like_gpt2, prepared, with_labels

CONFIGS = {
    "roberta": {"model_type": "roberta", "max_position_embeddings": 18, "pad_token_id": 1},
    "vit": {"model_type": "vit", "image_size": 224},
    "bare": {"model_type": "gpt2", "vocab_size": 400, "eos_token_id": 50256},
    "masked": {"model_type": "bert", "vocab_size": 400, "mask_token_id": 399, "pad_token_id": 7},
}


def experiment(**keys):
    return Experiment.parse(
        {"dataset": "own", "model": "gpt", "objective": "causal_lm"} | keys, "x"
    )


def model(id, **keys):
    return {"name": "transformers", "id": id, **keys}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    like_gpt2(root / "gpt2", n_positions=32)
    like_gpt2(root / "short", n_positions=32, vocab_size=20)
    like_bert(root / "bert")
    for name, config in CONFIGS.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config))
    return Workspace(root)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    documents, text, ids = (Workspace(tmp_path_factory.mktemp("data")) for _ in range(3))
    (text.root / "long.txt").write_text("the cat sat on the mat\n" * 200)
    for split in ("train", "validation", "test"):
        np.save(ids.root / f"{split}.npy", np.arange(300 if split == "test" else 200))
    return {
        "documents": with_labels(documents, [f"{'the cat ' * (n % 9)}{n}" for n in range(200)]),
        "text": prepared(text, source="text", path="long.txt"),
        "ids": prepared(
            ids, source="tokens", path={x: f"{x}.npy" for x in ("train", "validation", "test")}
        ),
    }


@pytest.fixture
def settle(workspace, datasets):
    return lambda data, **keys: tokenised(experiment(**keys), datasets[data], workspace)


@pytest.mark.parametrize(
    ("data", "keys", "expected"),
    [
        ("text", {}, {"tokenizer": "bytes", "context": 128, "packing": True, "vocabulary": 258}),
        ("text", {"tokenizer": "characters"}, {"vocabulary": 14, "end_id": 11, "mask_id": 12}),
        ("documents", {"objective": "classification"}, {"packing": False}),
        ("text", {"tokenizer": "bert", "context": 8}, {"loses_text": True}),
        ("text", {"tokenizer": "gpt2", "context": 8}, {"loses_text": None}),
        (
            "text",
            {"model": model("gpt2")},
            {"tokenizer": "gpt2", "context": 32, "is_models_own": True},
        ),
        ("text", {"model": model("gpt2"), "tokenizer": "./gpt2"}, {"is_models_own": True}),
        ("text", {"model": model("gpt2", config={"max_position_embeddings": 40})}, {"context": 40}),
        (
            "text",
            {"model": model("roberta"), "tokenizer": "bert"},
            {"context": 16, "is_models_own": False},
        ),
        (
            "text",
            {"model": model("short", weights="none"), "tokenizer": "bytes"},
            {"vocabulary": 258},
        ),
        (
            "text",
            {"model": model("gpt2", weights="none"), "objective": "masked_lm"},
            {"vocabulary": 264, "mask_id": 263, "is_models_own": False},
        ),
        ("ids", {}, {"tokenizer": None, "vocabulary": 300, "mask_id": None, "pad_id": 0}),
        ("ids", {"objective": "masked_lm"}, {"vocabulary": 301, "mask_id": 300}),
        ("ids", {"model": model("bare")}, {"vocabulary": 400, "end_id": None}),
        ("ids", {"model": model("bare", config={"vocab_size": 333})}, {"vocabulary": 333}),
        (
            "ids",
            {"model": model("masked"), "objective": "masked_lm"},
            {"vocabulary": 400, "mask_id": 399, "pad_id": 7},
        ),
    ],
)
def test_the_task_follows_the_data_and_the_model(settle, data, keys, expected):
    task = settle(data, **keys).task.to_json()
    assert {key: task.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("data", "keys", "reason"),
    [
        ("text", {"objective": "classification"}, "objective: .*label_column.*causal_lm"),
        ("text", {"augment": {"flip": "both"}}, "augment: "),
        ("text", {"model": "resnet18"}, "model.name: resnet18 takes only images"),
        ("text", {"model": {"name": "timm", "id": "x"}}, "model.name: timm takes only images"),
        ("text", {"model": model("vit")}, "model.id: vit takes only images"),
        ("text", {"mask_rate": 0.3}, "mask_rate: it is for masked_lm"),
        ("text", {"model": {"name": "gpt", "freeze": True}}, "model.freeze: .*init_from"),
        ("text", {"packing": False}, "packing: .* one long text"),
        ("text", {"model": model("bare")}, "tokenizer: bare has no tokenizer.json"),
        ("text", {"tokenizer": "./absent"}, "tokenizer: there is no folder ./absent"),
        ("text", {"model": model("gpt2"), "objective": "masked_lm"}, "tokenizer: .* no mask token"),
        (
            "text",
            {"model": model("gpt2"), "context": 33},
            "context: 33 .* n_positions is 32 in .*gpt2/config.json",
        ),
        (
            "text",
            {"model": model("roberta"), "context": 17},
            "context: 17 .* 16 tokens .* 2 unused",
        ),
        (
            "text",
            {"model": model("short"), "tokenizer": "bytes"},
            "tokenizer: bytes has 258 .* vocab_size is 20",
        ),
        ("text", {"model": model("short")}, "tokenizer: the tokenised .* vocab_size is 20"),
        ("text", {"context": 2000}, r"context: a row needs 2,001 tokens, and the \w+ split"),
        (
            "documents",
            {"objective": "classification", "tokenizer": "bert", "context": 2},
            "context: 2 leaves no room",
        ),
        ("ids", {"tokenizer": "characters"}, "tokenizer: characters takes its alphabet"),
        ("ids", {"tokenizer": "bytes"}, r"dataset: .*test\.npy has the id 258 at position 258"),
        ("ids", {"model": model("bare"), "objective": "masked_lm"}, "tokenizer: .* mask_token_id"),
    ],
)
def test_each_mistake_is_named_by_its_key(settle, data, keys, reason):
    with pytest.raises(InputError, match=f"^{reason}"):
        settle(data, **keys)


@pytest.mark.parametrize(
    "keys", [{"objective": "masked_lm"}, {"tokenizer": "bytes"}, {"context": 8}, {"model": "gpt"}]
)
def test_the_keys_of_text_are_refused_for_images(keys):
    images = {"model": "resnet18", "objective": "classification"}
    check_not_text(experiment(**images))
    with pytest.raises(InputError, match=rf"^{next(iter(keys))}.* has images"):
        check_not_text(experiment(**images | keys))


def test_what_was_cut_short_and_a_foreign_tokenizer_are_said_once(bare, datasets, caplog):
    like_gpt2(bare.root / "gpt2")
    keys = {"objective": "classification", "tokenizer": "bytes", "context": 10}
    with caplog.at_level(logging.INFO, "meshrun"):
        for rank in (1, 2):
            config = experiment(model=model("gpt2", lora={"rank": rank}), **keys)
            tokenised(config, datasets["documents"], bare)
    texts = list(datasets["documents"].texts("train"))
    foreign, counts, cut = caplog.messages
    assert "bytes is not among the files of gpt2" in foreign
    assert f"train {sum(min(len(x), 10) for x in texts):,} in {len(texts)} rows" in counts
    assert f"train {sum(len(x) > 10 for x in texts)} of {len(texts)}" in cut


def test_a_runs_own_tokenizer_overrides_the_lookup(workspace, datasets):
    saved = Tokenizer.characters("xyz")
    found = tokenised(experiment(tokenizer="./gone"), datasets["text"], workspace, saved)
    assert (found.tokenizer, found.task.tokenizer_sha256) == (saved, saved.sha256)


def test_a_process_notices_an_edited_folder_and_a_cleaned_cache(bare, datasets):
    def settled():
        return tokenised(experiment(tokenizer="ours"), datasets["text"], bare)

    like_gpt2(bare.root / "ours")
    first = settled()
    assert settled() is first
    remove(bare.state("tokens"))
    assert len(settled().tokens.rows("train", 8))
    like_bert(bare.root / "ours")
    assert settled().task.vocabulary != first.task.vocabulary


@pytest.mark.full
def test_a_tokenizer_of_the_hub_is_had_again_offline_and_with_few_imports(bare, monkeypatch):
    name = "openai-community/gpt2"
    expected = named_tokenizer(name, bare).sha256
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program = (
        "import sys, meshrun; from meshrun.planning.text import named_tokenizer; "
        f"print(named_tokenizer({name!r}, meshrun.Workspace('.')).sha256, "
        "*sys.modules.keys() & {'tokenizers', 'torch', 'transformers'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [expected]


def test_an_id_beyond_the_vocabulary_is_placed_in_its_file_and_not_in_its_split(tmp_path):
    np.save(tmp_path / "all.npy", np.where(np.arange(2000) == 1990, 999, 1))
    data = prepared(workspace := Workspace(tmp_path), source="tokens", path="all.npy")
    with pytest.raises(InputError, match="id 999 at position 1990"):
        tokenised(experiment(tokenizer="bytes"), data, workspace)
