import math
from dataclasses import replace

import numpy as np
import pytest

from meshrun.config.retraining import Retrain
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.formats.text_task import PADDING, TextTask
from meshrun.planning.text_models import named_tokenizer
from meshrun.reports import decision
from meshrun.retraining import held_out as choosing
from meshrun.retraining import language_gate, passages
from meshrun.retraining.block_rows import encoded, rows_of
from meshrun.retraining.comparison import Kind, obstacle
from meshrun.retraining.held_out import Block, held_out
from meshrun.retraining.indexes import read_index, repeats
from meshrun.retraining.text_index import TextIndex
from tests.retraining.texts import json_lines, prose
from tests.tiny_tokenizers import like_bert, prepared

BOOK = prose(0, 30_000)


@pytest.fixture
def indexed(bare):
    def indexed(content, **keys):
        """Of one text, of a list of documents, or of an array of ids."""
        if isinstance(content, np.ndarray):
            np.save(bare.root / "ids.npy", content)
            keys |= {"source": "tokens", "path": "ids.npy"}
        else:
            is_one = isinstance(content, str)
            keys |= {"source": "text", "path": "book.txt" if is_one else "rows.jsonl"}
            (bare.root / keys["path"]).write_text(content if is_one else json_lines(content))
        data = prepared(bare, **keys)
        return data, TextIndex.of(data)

    return indexed


def task_of(tokenizer, **keys):
    ids = {key: getattr(tokenizer, key) for key in ("vocabulary", "pad_id", "end_id", "mask_id")}
    named = {"tokenizer": tokenizer.name, "tokenizer_sha256": tokenizer.sha256}
    defaults = {"objective": "causal_lm", "context": 8, "packing": True, "is_models_own": False}
    return TextTask(**defaults | ids | named | keys)


def test_passages_hash_as_stored_indexes_expect_however_they_are_read(indexed):
    data, index = indexed(BOOK)
    whole = passages.of_content(data.texts("train")[0].encode(), index.spacing)
    assert index.trained_passages.tolist() == sorted(set(whole.tolist()))
    base = 0x9E3779B97F4A7C15
    sums = (sum((first + at + 1) * base ** (63 - at) for at in range(64)) for first in range(37))
    plain = [each * 0xBF58476D1CE4E5B9 % 2**64 for each in sums]
    assert passages.of_content(bytes(range(100)), 2).tolist() == [x for x in plain if x < 2**63]


def test_the_sample_of_passages_is_bounded(indexed, monkeypatch):
    _, dense = indexed(BOOK)
    monkeypatch.setattr(passages, "_MOST_HASHES", 1000)
    _, sparse = indexed(BOOK)
    assert 600 < len(sparse.trained_passages) < 1000
    assert (sparse.changes(dense)["share_new"], sparse.changes(dense)["share_gone"]) == (0, 0)


@pytest.mark.parametrize("as_ids", [False, True])
def test_of_one_text_that_has_moved_what_the_champion_saw_is_left_out(indexed, tmp_path, as_ids):
    def given(text):
        return np.frombuffer(text.encode(), np.uint8) if as_ids else text

    indexed(given(BOOK))[1].write(tmp_path / "examples.npz")
    champion, seen = read_index(tmp_path / "examples.npz"), BOOK[: int(0.8 * len(BOOK))]
    data, ours = indexed(given(BOOK + prose(1, 9000)))
    assert held_out(data, [ours, champion], 16).left_out == 0

    data, ours = indexed(given(prose(1, 9000) + BOOK))
    found = held_out(data, [ours, champion], 16)
    kept = [
        bytes(block.content.tolist()).decode() if as_ids else block.content
        for block in found.blocks
    ]
    assert not any(text[:200] in seen for text in kept)
    overlap = len(seen) + len(prose(1, 9000)) - 0.8 * ours.size
    assert found.left_out == pytest.approx(overlap, abs=600)
    assert ours.changes(champion)["share_new"] == pytest.approx(9 / 39, abs=0.02)


def test_documents_are_pieces_and_are_known_though_edited_short_or_moved(indexed):
    short, long = [f"note {n}" for n in range(200)], [prose(n, 60) for n in range(400)]
    data, champion = indexed(short + long)
    trained = set(data.texts("train"))
    data, ours = indexed([*short, *short, *(f"{text}!" for text in long)], validation=0.4)
    found = held_out(data, [ours, champion], 16)
    expected = {text for text in data.texts("validation") if text.rstrip("!") not in trained}
    assert sorted(block.content for block in found.blocks) == sorted(expected)
    assert found.pieces.tolist() == list(range(len(expected)))
    assert (ours.changes(champion)["added"], ours.changes(champion)["removed"]) == (400, 400)


def test_a_heading_that_every_document_has_does_not_count_as_seen(indexed):
    data, index = indexed([f"{prose('heading', 60)}\n{n} {prose(n, 40)}" for n in range(300)])
    found = held_out(data, [index], 128)
    assert len(set(found.pieces)) > 0.7 * len(data.texts("validation"))


def test_a_long_text_makes_a_few_dozen_pieces_and_a_huge_one_is_sampled(indexed, monkeypatch):
    data, index = indexed(BOOK, validation=0.6)
    found = held_out(data, [index], 16)
    assert "".join(block.content for block in found.blocks) == data.texts("validation")[0]
    assert len(found.blocks) > 150 > 50 > len(set(found.pieces)) >= 48
    monkeypatch.setattr(choosing, "_MOST_SIZE", 20_000)
    found = held_out(data, [index], 16)
    assert found.is_sample
    assert 14_000 < sum(block.size for block in found.blocks) < 26_000


def test_a_sample_of_documents_does_not_follow_the_hash_that_split_them(indexed, monkeypatch):
    monkeypatch.setattr(choosing, "_MOST_DOCUMENTS", 50)
    data, index = indexed([f"note {n}" for n in range(2000)])
    assert 35 < len(held_out(data, [index], 16).blocks) < 65


def test_text_that_was_rolled_back_is_recognised_until_it_is_undone_or_outgrown(indexed):
    good, bad = prose(0, 5000), prose(1, 1000)
    before, rolled_back = indexed(good)[1], indexed(good + bad)[1]
    for text, is_repeat in [(bad + "more", True), (prose(2, 100), False), (bad + BOOK, False)]:
        assert repeats(indexed(good + text)[1], rolled_back, before, 0.1) == is_repeat


def block(text, before=""):
    return Block(text, before, len(text.encode()), 0, 0)


def test_every_token_of_a_block_is_predicted_once():
    tokenizer, blocks = Tokenizer.bytes(), [block("a first block"), block(" é goes on", "ck")]
    found = encoded(blocks, task := task_of(tokenizer), tokenizer)
    rows, owners = rows_of(found, task, task.context)
    for number, each in enumerate(blocks):
        targets = rows[:][owners == number, 1:]
        assert tokenizer.decode(targets[targets != PADDING]) == each.content
    assert [(each.ids[0], each.charge) for each in found] == [(tokenizer.end_id, 0), (ord("k"), 0)]
    (alone,) = encoded(blocks[:1], replace(task, packing=False), tokenizer)
    assert alone.charge == math.log(tokenizer.vocabulary)  # for the first, which nothing precedes


def test_a_tokenizer_pays_for_the_text_that_it_loses(bare):
    letters = Tokenizer.characters("abc ")
    (found,) = encoded([block("a know é")], task_of(letters), letters)
    assert (found.lost, found.charge) == (6, pytest.approx(6 * math.log(256)))
    like_bert(bare.root / "uncased")
    uncased = named_tokenizer("uncased", bare)
    assert encoded([block("The CAT\n42")], task_of(uncased), uncased)[0].lost == 7
    ids = Block(np.array([1, 99, 2]), np.array([3]), 3, 0, 0)
    (found,) = encoded([ids], task_of(letters), None)
    assert (found.ids.tolist(), found.lost) == ([3, 1, 2], 1)


def test_only_scores_that_measure_the_same_thing_are_compared():
    def kind(alphabet="ab", rate=0.15, ids=False, **keys):
        return Kind(task_of(Tokenizer.characters(alphabet), **keys), rate, ids)

    masked, classifier = {"objective": "masked_lm"}, {"objective": "classification"}
    assert obstacle(kind(), kind("abc", context=64)) is None
    assert obstacle(kind(**classifier), kind("abc", **classifier)) is None
    assert obstacle(kind(**masked), kind(**masked, context=64)) is None
    assert "tokens of 'characters' have changed" in obstacle(kind(**masked), kind("abc", **masked))
    assert "from 0.3 to 0.15" in obstacle(kind(**masked), kind(rate=0.3, **masked))
    assert "champion is a masked_lm" in obstacle(kind(), kind(**masked))
    assert "same tokenizer" in obstacle(kind(ids=True), kind("abc", ids=True))
    assert "of token ids" in obstacle(kind(), kind(ids=True))
    assert "classifies images" in obstacle(kind(**classifier), Kind(None, 0.15, False))


def losses(challenger, champion=None, guessing=3.0):
    """Each is in nats a byte."""
    random, sizes = np.random.default_rng(0), np.full(48, 500.0)
    ours, theirs, guessed = (
        rate and sizes * random.normal(rate, 0.02, 48) for rate in (challenger, champion, guessing)
    )
    return language_gate.Losses("byte", sizes, 24_000, 0, False, ours, theirs, guessed)


def failed(given, **settings):
    return [x.name for x in language_gate.check_losses(given, Retrain(**settings)) if not x.passed]


def test_a_language_model_must_beat_guessing_and_the_champion_or_stay_within_the_margin():
    assert failed(losses(2.0)) == failed(losses(2.0, 2.05)) == []
    assert failed(losses(3.0)) == failed(losses(3.0, 4.0)) == ["guessing"]
    assert failed(losses(2.02, 2.0)) == failed(losses(2.02, 2.0), margin=0.005) == ["paired test"]
    assert failed(losses(2.02, 2.0), margin=0.02) == []
    assert failed(losses(math.nan, 2.0)) == ["guessing", "paired test"]
    assert failed(losses(None)) == ["examples"]


def test_a_decision_shows_a_users_text_as_text():
    given, name = losses(2.0, 2.1), "\x1b[2J<b>*x*|\n"
    result = {
        **dict.fromkeys(["revision", "mlflow_url"]),
        "experiment": "plays",
        "decision": "promoted",
        "reason": "",
        "checks": [],
        "champion_version": 2,
        "compared_with": 1,
        "left_out": 0,
        "confidence": 0.95,
        "data": {"unit": "byte", "size": 5000, "documents": None},
        "recipe": {"dataset.text_column": ["text", name]},
        "scores": language_gate.scores(given, 0.95),
    }
    assert r"\x1b[2J<b>*x*|\n" in decision.as_text(result)
    assert r"\\x1b\[2J\<b\>\*x\*\|\\n" in decision.as_markdown(result)
