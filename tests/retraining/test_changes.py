import json
from types import SimpleNamespace

import pytest

import meshrun
from meshrun.config.retraining import Retrain
from meshrun.retraining.changes import between, inputs_of
from tests.retraining.texts import json_lines, prose
from tests.tiny_tokenizers import like_bert, like_gpt2

IMAGES = SimpleNamespace(kind="images", fingerprint="")


@pytest.mark.parametrize(
    ("overrides", "file", "changed"),
    [
        ({"epochs": 1, "retrain": {"cron": None, "keep_runs": 2}}, "notes.py", []),
        ({"optimizer.momentum": 0.5}, "notes.py", ["parameters"]),
        ({"retrain.margin": 0.01}, "notes.py", ["gate"]),
        ({}, "blocks.py", ["code"]),
    ],
)
def test_only_what_could_alter_a_decision_is_a_change(bare, overrides, file, changed):
    def inputs(overrides):
        job = meshrun.load("tiny", {"model": "nets:build", **overrides})
        return inputs_of(job, IMAGES, job.config.retrain or Retrain())

    (bare.root / "nets.py").write_text("import blocks\n")
    (bare.root / "blocks.py").touch()
    before = inputs({})
    (bare.root / file).write_text("WIDTH = 2\n")
    assert [key for key, value in inputs(overrides).items() if before[key] != value] == changed


@pytest.fixture
def notes(bare):
    """Labelled texts and a tokenizer, and the inputs of an experiment on them."""
    texts, labels = [prose(n, 8) for n in range(40)], ["a", "b"] * 20
    like_bert(bare.root / "words")

    def inputs(texts=texts, labels=labels, **keys):
        (bare.root / "notes.jsonl").write_text(json_lines(texts, labels))
        datasets = {"notes": {"source": "text", "path": "notes.jsonl"}}
        experiment = {"dataset": "notes", "model": "gpt", "tokenizer": "words"} | keys
        bare.params.write_text(json.dumps({"datasets": datasets, "experiments": {"e": experiment}}))
        job = meshrun.load("e")
        return inputs_of(job, meshrun.prepare(job.dataset), Retrain())

    return SimpleNamespace(texts=texts, labels=labels, inputs=inputs)


def test_a_text_a_label_or_a_tokenizers_files_are_a_change_and_their_order_is_none(bare, notes):
    before = notes.inputs()
    (bare.root / "words/README.md").write_text("About it")
    assert between(before, notes.inputs(notes.texts[::-1], notes.labels[::-1])) == []
    assert between(before, notes.inputs(["edited", *notes.texts[1:]])) == ["data"]
    assert between(before, notes.inputs(labels=notes.labels[::-1])) == ["data"]
    like_gpt2(bare.root / "words")
    assert between(before, notes.inputs()) == ["tokenizer"]


def test_a_language_model_ignores_labels_and_its_alphabet_is_part_of_the_data(notes):
    keys = {"objective": "causal_lm", "tokenizer": "characters"}
    before = notes.inputs(**keys)
    assert between(before, notes.inputs(labels=notes.labels[::-1], **keys)) == []
    assert between(before, notes.inputs(["é", *notes.texts[1:]], **keys)) == ["data"]
