"""The token cache, and the rows that are read from it."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrun.data.text import token_cache, tokenising
from meshrun.data.text.token_cache import tokens_of
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.formats.text_task import PADDING
from meshrun.formats.tokens import Tokens
from meshrun.planning.text_models import named_tokenizer
from meshrun.runs.caches import caches
from tests.file_damage import DAMAGES
from tests.tiny_tokenizers import like_bert, like_gpt2, like_llama, prepared, with_labels

BYTES = Tokenizer.bytes()
TEXTS = [f"{'the cat sat, naïve ' * (at % 7)}dog {at}" for at in range(40)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that documents span chunks, and batches too."""
    monkeypatch.setattr(token_cache, "CHUNK_BYTES", 32)
    monkeypatch.setattr(tokenising, "_BATCH_CHARACTERS", 400)


@pytest.fixture
def documents(bare):
    return with_labels(bare, TEXTS)


@pytest.fixture(params=[None, like_bert, like_gpt2, like_llama])
def tokenizer(request, bare):
    if not request.param:
        return BYTES
    request.param(bare.root / "tiny")
    return named_tokenizer("tiny", bare)


def test_each_objective_gets_its_rows(bare, documents, tokenizer):
    texts = list(documents.texts("train"))
    whole = [[*tokenizer.encode(text), tokenizer.end_id] for text in texts]

    packed = tokens_of(bare, documents, tokenizer, "causal_lm", 7, True)
    stream, rows = [x for ids in whole for x in ids], Tokens.open(packed.folder).rows("train", 7)
    assert rows[:].tolist() == [stream[at : at + 8] for at in range(0, len(stream) - 7, 7)]
    assert (len(rows), rows.lengths) == ((len(stream) - 1) // 7, None)
    assert (packed.count("train"), packed.cut_short("train")) == (len(stream), 0)
    assert packed.text_bytes("train") == len("".join(texts).encode())
    assert tokens_of(bare, documents, tokenizer, "masked_lm", 9, True) == packed

    context = sorted(map(len, whole))[len(whole) // 2] - 2  # some lose only their end token
    apart = tokens_of(bare, documents, tokenizer, "causal_lm", context, False)
    rows, width = apart.rows("train", context), context + 1
    assert rows[:].tolist() == [(ids + [PADDING] * width)[:width] for ids in whole]
    assert rows.lengths.tolist() == [min(len(ids), width) for ids in whole]
    assert apart.cut_short("train") == sum(len(ids) - 1 > width for ids in whole) > 0

    classified = tokens_of(bare, documents, tokenizer, "classification", 20, False)
    rows, expected = classified.rows("train", 20), tokenizer.rows(texts, 20)
    np.testing.assert_array_equal(rows[np.array([5, 0, 5])], expected[[5, 0, 5]], strict=True)
    np.testing.assert_array_equal(rows[:], expected, strict=True)
    assert classified.cut_short("train") == (tokenizer.rows(texts, 21)[:, -1] != PADDING).sum()


def test_one_long_text_gets_no_end_token(bare, tokenizer):
    (bare.root / "long.txt").write_text("\n".join(TEXTS))
    data = prepared(bare, source="text", path="long.txt")
    tokens = tokens_of(bare, data, tokenizer, "causal_lm", 8, True)
    for split in data.manifest["splits"]:
        assert tokens.ids(split).tolist() == tokenizer.encode(data.texts(split)[0])


def test_a_text_without_a_token_still_has_a_row(bare):
    like_bert(bare.root / "tiny")
    definition = json.loads((file := bare.root / "tiny/tokenizer.json").read_text())
    file.write_text(json.dumps(definition | {"post_processor": None}))
    tokenizer, data = (
        named_tokenizer("tiny", bare),
        with_labels(bare, ["\u200b" * n for n in range(1, 30)]),
    )
    rows = tokens_of(bare, data, tokenizer, "classification", 2, False).rows("train", 2)
    assert rows[:2].tolist() == [[tokenizer.end_id, PADDING]] * 2


def test_ids_take_two_bytes_where_they_fit(bare, documents):
    assert tokens_of(bare, documents, BYTES, "causal_lm", 8, True).ids("train").dtype == np.uint16
    wide = Tokenizer.characters("".join(map(chr, range(2**16, 2**17))))
    assert tokens_of(bare, documents, wide, "causal_lm", 8, True).ids("train")[0] == 2**16 + 2


def test_rows_beyond_the_last_or_of_another_context_are_refused(bare, documents):
    tokens = tokens_of(bare, documents, BYTES, "classification", 8, False)
    assert tokens.rows("train", 8)[1000:].shape == (0, 8)
    with pytest.raises(IndexError):
        tokens.rows("train", 8)[np.array([1000])]
    with pytest.raises(ValueError, match="context of 8"):
        tokens.rows("train", 4)


def test_a_damaged_file_is_made_again(bare, documents):
    def contents():
        folder = tokens_of(bare, documents, BYTES, "classification", 8, False).folder
        return {file: file.read_bytes() for file in folder.iterdir()}

    before = contents()
    for file in (file for file in before if file.name.startswith(("train", "manifest"))):
        for damage in DAMAGES.values():
            damage(file)
            assert contents() == before


def test_several_that_ask_at_once_get_one_folder(bare, documents):
    (bare.state("tokens") / ".draft-of-a-killed-one").mkdir(parents=True)

    def ask(_):
        folder = tokens_of(bare, documents, BYTES, "causal_lm", 8, True).folder
        return folder, (folder / "train-ids.npy").stat().st_ino

    with ThreadPoolExecutor(3) as pool:
        ((folder, _),) = set(pool.map(ask, range(3)))
    assert list(folder.parent.iterdir()) == [folder]
    assert folder.parent in caches(bare)


def test_ids_are_linked_and_not_copied(bare):
    np.save(bare.root / "ids.npy", np.arange(500))
    data = prepared(bare, source="tokens", path="ids.npy")
    tokens = tokens_of(bare, data, None, "causal_lm", 4, True)
    assert tokens.rows("train", 4)[:2].tolist() == [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8]]
    assert tokens.text_bytes("train") is None
    assert (tokens.folder / "train-ids.npy").samefile(data.ids("train").filename)
