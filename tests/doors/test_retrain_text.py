"""Retraining on text. Each test has an experiment of its own, in one workspace."""

from pathlib import Path

import numpy as np
import pytest

import meshrun
from tests.retraining.texts import json_lines, prose
from tests.workspaces import read

pytestmark = pytest.mark.heavy

PARAMS = """\
datasets:
  book: {source: text, path: book.txt, validation: 0.2}
  notes: {source: text, path: notes.jsonl}
  tickets: {source: text, path: tickets.jsonl, validation: 0.2}
  ids: {source: tokens, path: ids.npy, validation: 0.2}
experiments:
  tickets: &tiny
    dataset: tickets
    model: {name: gpt, layers: 1, heads: 1, width: 16}
    tokenizer: characters
    context: 16
    devices: 1
    batch_size: 16
    steps: 60
    optimizer: {name: adam, learning_rate: 0.01}
  book: {<<: *tiny, dataset: book, objective: causal_lm}
  notes: {<<: *tiny, dataset: notes, objective: masked_lm, steps: 600}
  ids: {<<: *tiny, dataset: ids, objective: causal_lm, tokenizer: null}
"""
BOOK = prose(0, 20_000)


@pytest.fixture(scope="module")
def shell(new_workspace):
    return new_workspace(PARAMS)


def retrain(shell, experiment, *overrides, **flags):
    return meshrun.retrain(experiment, overrides, workspace=meshrun.Workspace(shell.root), **flags)


def failed(result):
    return [check["name"] for check in result["checks"] if not check["passed"]]


def test_a_language_model_is_replaced_by_a_better_one_with_another_tokenizer(shell):
    (shell.root / "book.txt").write_text(BOOK)
    first = retrain(shell, "book")
    assert (first["decision"], first["champion_version"]) == ("promoted", 1)
    bits = first["result"]["test_bits_per_byte"]
    assert first["scores"]["challenger"] == pytest.approx(bits, rel=0.03)
    assert retrain(shell, "book")["decision"] == "unchanged"

    # Text at the start moves some of what the champion trained on into validation.
    (shell.root / "book.txt").write_text(f"{prose(1, 4000)} {BOOK[:75_000]} é {BOOK[75_000:]}")
    second = retrain(shell, "book", "tokenizer=bytes", "context=24", "steps=300")
    assert (second["decision"], second["champion_version"]) == ("promoted", 2)
    assert second["scores"]["champion"] == pytest.approx(bits, rel=0.03)
    assert second["left_out"] == pytest.approx(0.3 * len(prose(1, 4000)), abs=600)
    assert (second["scores"]["champion_lost"], second["scores"]["challenger_lost"]) == (2, 0)
    assert "about 17% is new" in Path(second["run_dir"], "decision.md").read_text()
    version = shell.mlflow().get_model_version_by_alias("book", "champion")
    assert float(version.tags["gate/gain"]) == second["scores"]["gain"] > 0.05


@pytest.mark.full
def test_a_classifier_is_gated_as_photos_are_and_stays_rolled_back(shell):
    def write(names, count):
        labels = names * count
        texts = [f"{name[0] * 3} {at} {prose(at, 4)}" for at, name in enumerate(labels)]
        return texts, labels

    file, (texts, labels) = shell.root / "tickets.jsonl", write(["card", "loan"], 150)
    file.write_text(json_lines(texts, labels))
    assert retrain(shell, "tickets")["decision"] == "promoted"

    more, new = write(["<b>*fee*</b>"], 150)
    file.write_text(json_lines(texts + more, labels + new))
    result = retrain(shell, "tickets", "context=8")
    assert (result["decision"], result["data"]["added"]) == ("promoted", 150)
    assert [check["name"] for check in result["checks"]][-2:] == ["classes", "old classes"]
    assert r"\<b\>\*fee\*" in Path(result["run_dir"], "decision.md").read_text()

    assert shell.json("rollback", "tickets")["champion_version"] == 1
    file.write_text(json_lines(texts + more, labels[::-1] + new))
    result = retrain(shell, "tickets", "context=8")
    assert (failed(result), result["data"]["relabelled"]) == (["rollback", "relabelling"], 300)


@pytest.mark.full
def test_masked_models_are_compared_only_under_the_same_masks(shell):
    (shell.root / "notes.jsonl").write_text(json_lines([prose(n, 40) for n in range(600)]))
    first = retrain(shell, "notes")
    assert (first["decision"], first["scores"]["unit"]) == ("promoted", "bits a masked token")
    worse = retrain(shell, "notes", "steps=5", "context=24")
    assert "paired test" in failed(worse)
    assert worse["scores"]["champion"] == first["scores"]["challenger"]
    other = retrain(shell, "notes", "steps=5", "mask_rate=0.3")
    assert failed(other) == ["comparable"]
    assert "mask_rate has changed from 0.15 to 0.3" in other["reason"]


@pytest.mark.full
def test_the_flow_retrains_on_token_ids_from_the_champions_weights(shell):
    np.save(shell.root / "ids.npy", np.frombuffer(BOOK.encode(), np.uint8))
    assert retrain(shell, "ids")["decision"] == "promoted"
    np.save(shell.root / "ids.npy", np.frombuffer((BOOK + prose(1, 2000)).encode(), np.uint8))
    result = shell.json("retrain", "ids", "--set", "retrain.from_champion=true")
    assert read(Path(result["run_dir"], "run.json"))["origin"]["fresh"] == []
    assert (result["decision"], result["scores"]["unit"]) == ("promoted", "bits a token")
    assert (result["left_out"], result["changed"]) == (0, ["data", "parameters"])
