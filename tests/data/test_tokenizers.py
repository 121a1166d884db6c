"""Tokenizers, held to the `tokenizers` library and to transformers' AutoTokenizer."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from meshrun.config.workspace import Workspace
from meshrun.data.text import encoding
from meshrun.data.text.encoding import Encoder
from meshrun.data.text.tokenising import tokenised_chunks
from meshrun.data.text.tokenizer import END, MASK, UNKNOWN, Tokenizer
from meshrun.errors import InputError
from meshrun.formats.text_task import PADDING
from meshrun.planning.text_models import named_tokenizer
from tests.file_damage import DAMAGES
from tests.tiny_tokenizers import SENTENCES, like_bert, like_gpt2, like_llama

ALPHABET = f"ab \n\r\0é日😀{END}{MASK}"
BUILT_IN = {"characters": Tokenizer.characters(ALPHABET), "bytes": Tokenizer.bytes()}
LETTERS = (st.integers(0, 0xD7FF) | st.integers(0xE000, sys.maxunicode)).map(chr)
TEXTS = st.lists(LETTERS | st.sampled_from([*ALPHABET, END, MASK, UNKNOWN])).map("".join)
SAMPLES = [
    *SENTENCES,
    "Héllo,  World!\n\nIt's 2,048 km\t(or   12.5 mi).\r\n 日本語 😀 naïve",
    " a <mask> [MASK] b<|endoftext|> [SEP] </s> <|im_end|> c ",
    "def f(x):\n    return  1\n  2",
    "so very long, " * 300,
]
PUBLISHED = [
    pytest.param("openai-community/gpt2", marks=pytest.mark.heavy),
    pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.heavy),
    pytest.param("FacebookAI/roberta-base", marks=pytest.mark.full),
    pytest.param("google-bert/bert-base-uncased", marks=pytest.mark.full),
    pytest.param("google-bert/bert-base-cased", marks=pytest.mark.full),
    pytest.param("distilbert/distilbert-base-uncased", marks=pytest.mark.full),
    pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.full),
]


def read(folder):
    return named_tokenizer(folder.name, Workspace(folder.parent))


def in_chunks(tokenizer, text):
    """Cut at every place where a long document may be."""
    parts = re.split(r"(?<=\S)(?=[ \n]\S)", text)
    chunks = [(part, at == len(parts)) for at, part in enumerate(parts, 1)]
    return [int(x) for batch in tokenised_chunks(tokenizer, chunks) for c in batch for x in c.ids]


@pytest.mark.parametrize("name", BUILT_IN)
@given(text=TEXTS)
def test_numpy_gives_the_librarys_ids_and_no_special_one(name, text):
    tokenizer = BUILT_IN[name]
    ids = tokenizer.encode(text)
    assert ids == Encoder(tokenizer.definition, tokenizer.settings).encode(text)
    assert not {tokenizer.end_id, tokenizer.mask_id} & set(ids)
    known = [x if name == "bytes" or x in ALPHABET else UNKNOWN for x in text]
    assert tokenizer.decode(ids) == "".join(known)


def test_the_built_in_ids():
    characters, of_bytes = Tokenizer.characters("ba\n"), BUILT_IN["bytes"]
    assert characters.tokens() == ["\n", "a", "b", END, MASK, UNKNOWN]
    assert (characters.end_id, characters.mask_id, characters.pad_id) == (3, 4, 3)
    assert (of_bytes.end_id, of_bytes.mask_id, of_bytes.vocabulary) == (256, 257, 258)
    text = "".join(
        map(chr, [*range(0x800), *range(0x800, 0xD800, 0x400), *range(2**16, 2**20, 2**16)])
    )
    assert of_bytes.library.encode(text).ids == list(text.encode())


def test_rows_are_cut_and_padded_and_never_empty():
    assert encoding.PADDING == PADDING
    rows = BUILT_IN["bytes"].rows(["abcd", "a\udcff", ""], 3)
    assert rows.dtype == np.int32
    assert rows.tolist() == [[97, 98, 99], [97, 63, PADDING], [256, PADDING, PADDING]]
    assert BUILT_IN["bytes"].decode(rows[1]) == "a?"
    assert BUILT_IN["bytes"].rows([], 3).shape == (0, 3)


@pytest.mark.parametrize("make", [like_bert, like_gpt2, like_llama])
def test_rows_and_chunks_are_as_the_library_encodes_whole_texts(tmp_path, make):
    library, tokenizer = make(tmp_path), read(tmp_path)
    for text in SAMPLES:
        assert in_chunks(tokenizer, text) == library.encode(text, add_special_tokens=False).ids
    library.enable_truncation(12)
    texts = [*SAMPLES, " " * 2000 + SAMPLES[-1]]
    for row, text in zip(tokenizer.rows(texts, 12), texts, strict=True):
        assert row[row != PADDING].tolist() == library.encode(text).ids


@pytest.mark.parametrize(
    ("make", "start", "end", "pad", "mask"),
    [
        (like_bert, [], "[SEP]", "[PAD]", "[MASK]"),
        (like_gpt2, [], "<|stop|>", "<|stop|>", None),
        (like_llama, ["<s>"], "<|eot|>", "<|eot|>", None),
    ],
)
def test_special_tokens_are_found_wherever_they_are_named(tmp_path, make, start, end, pad, mask):
    make(tmp_path)
    tokenizer = read(tmp_path)
    tokens = dict(enumerate(tokenizer.tokens()))
    ids = [*tokenizer.encode(""), tokenizer.end_id, tokenizer.pad_id, tokenizer.mask_id]
    assert list(map(tokens.get, ids)) == [*start, end, pad, mask]


@pytest.mark.parametrize("make", [like_bert, like_gpt2])
def test_a_vocabulary_alone_or_a_file_of_any_name_is_enough(tmp_path, make):
    library = make(tmp_path)
    library.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").rename(tmp_path / "ours.json")
    for tokenizer in (read(tmp_path), read(tmp_path / "ours.json")):
        row = tokenizer.rows(SAMPLES[:1], 200)[0]
        assert row[row != PADDING].tolist() == library.encode(SAMPLES[0]).ids


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"spiece.model": ""}, r"the folder .* has no tokenizer\.json"),
        ({"vocab.json": "{}"}, r".* or vocab\.json with merges\.txt"),
        ({"tokenizer.json": "{}"}, r"cannot read .*tokenizer\.json as a tokenizer"),
        ({"vocab.txt": "a", "tokenizer_config.json": "{"}, r".*tokenizer_config\.json is damaged"),
    ],
)
def test_what_is_no_tokenizer_is_named(tmp_path, files, reason):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"^tokenizer: {reason}"):
        read(tmp_path)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_saved_one_is_the_same_as_a_runs_and_as_a_folder(tmp_path, name):
    BUILT_IN[name].save(tmp_path / "saved")
    for again in (Tokenizer.load(tmp_path / "saved"), read(tmp_path / "saved")):
        assert again.sha256 == BUILT_IN[name].sha256
        assert again.encode(ALPHABET) == BUILT_IN[name].encode(ALPHABET)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file", [encoding.DEFINITION, encoding.SETTINGS])
def test_damage_to_a_saved_one_is_named(tmp_path, file, damage):
    BUILT_IN["bytes"].save(tmp_path)
    DAMAGES[damage](tmp_path / file)
    with pytest.raises(InputError, match=file):
        Tokenizer.load(tmp_path)


def test_the_part_for_a_logged_model_runs_without_meshrun(tmp_path):
    BUILT_IN["bytes"].save(tmp_path)
    shutil.copy(encoding.__file__, tmp_path)
    program = (
        "import sys; sys.modules['meshrun'] = None; from encoding import Encoder; "
        "print(Encoder.load('.').rows(['a'], 2).tolist())"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)) == [
        [97, -1]
    ]


def assert_as_transformers(tokenizer, place):
    auto = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(place)
    for text, row in zip(SAMPLES, tokenizer.rows(SAMPLES, 200), strict=True):
        assert row[row != PADDING].tolist() == auto(text, truncation=True, max_length=200).input_ids
        assert in_chunks(tokenizer, text) == auto.encode(text, add_special_tokens=False)
    end_id = auto.sep_token_id if auto.eos_token_id is None else auto.eos_token_id
    pad_id = end_id if auto.pad_token_id is None else auto.pad_token_id
    assert (tokenizer.end_id, tokenizer.pad_id) == (end_id, pad_id)
    assert (tokenizer.mask_id, tokenizer.vocabulary) == (auto.mask_token_id, len(auto))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_one_gives_the_ids_of_transformers(tmp_path, name):
    tokenizer = named_tokenizer(name, Workspace(tmp_path))
    assert_as_transformers(tokenizer, name)
    tokenizer.save(tmp_path / "saved")
    assert_as_transformers(tokenizer, tmp_path / "saved")
    assert read(tmp_path / "saved").sha256 == tokenizer.sha256


@pytest.mark.heavy
@pytest.mark.parametrize("name", BUILT_IN)
def test_transformers_loads_a_built_in_one_beside_any_model(tmp_path, name):
    BUILT_IN[name].save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert_as_transformers(BUILT_IN[name], tmp_path)


def test_padding_and_truncation_in_the_file_are_switched_off(tmp_path):
    library = like_bert(tmp_path)
    whole = library.encode(SAMPLES[0], add_special_tokens=False).ids
    library.enable_padding(length=500)
    library.enable_truncation(4)
    library.save(str(tmp_path / "tokenizer.json"))
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).truncation
    assert read(tmp_path).encode(SAMPLES[0]) == whole


def test_a_word_that_a_tokenizer_cannot_encode_is_bad_input():
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "absent"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    with pytest.raises(InputError, match=r"^tokenizer: words cannot encode a text"):
        Tokenizer.of("words", library, {}).encode("b")
