import csv
import gzip
import io
import json
import random
from itertools import pairwise

import numpy as np
import pytest

from meshrun import InputError
from meshrun.config.section import choose
from meshrun.config.workspace import Workspace
from meshrun.data.download import OfflineError
from meshrun.data.preparation import write_prepared
from meshrun.data.sources import SOURCES
from meshrun.data.text import decoding, splitting, spool
from meshrun.data.text.reading import documents
from tests.workspaces import SHARED_DATA

SPLITS = ("train", "validation", "test")
ODD = ['a "quoted", text; with\ttabs|bars', "two\nlines", " caf\u00e9 \u2019 ", "text"]
ROWS = [(text, "ab"[n % 2]) for n, text in enumerate(ODD + [f"ticket {n}" for n in range(60)])]


@pytest.fixture
def prepare(tmp_path):
    """Writes the files that it is given, and prepares the first unless `path` is given."""

    def prepare(files, source="text", out="out", **keys):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        keys = {"source": source} | ({"path": next(iter(files))} if files else {}) | keys
        chosen = choose(SOURCES, keys, "data", tag="source", noun="source")
        data = write_prepared(chosen, Workspace(tmp_path), tmp_path / out)
        data.verify()
        return data

    return prepare


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a little text crosses every kind of boundary."""
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 301)
    monkeypatch.setattr(spool, "BLOCK_BYTES", 37)
    monkeypatch.setattr(spool, "_ENTRIES_AT_A_TIME", 7)
    monkeypatch.setattr(splitting, "_DIGESTS_AT_A_TIME", 30)


def table(rows=ROWS, header=("text", "label"), **dialect):
    csv.writer(stream := io.StringIO(), **dialect).writerows([header, *rows])
    return stream.getvalue()


def jsonl(rows=ROWS):
    return "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)


def parquet(rows=ROWS):
    import pyarrow as pa
    from pyarrow.parquet import write_table

    texts, labels = zip(*rows, strict=True)
    write_table(pa.table({"label": labels, "text": texts}), stream := io.BytesIO(), 25)
    return stream.getvalue()


def npy(ids, dtype=None):
    np.save(stream := io.BytesIO(), np.array(ids, dtype))
    return stream.getvalue()


def rows_of(data, split):
    labels = [data.classes[label] for label in data.labels(split)]
    return list(zip(data.texts(split), labels, strict=True))


def prose(words, seed=0):
    pick = random.Random(seed).choices
    return "".join(
        pick(["to ", "be\n", "or  ", "n\u00f6t ", "\u65e5\u672c", "\U0001f642 ", "x"], k=words)
    )


def test_one_text_is_cut_by_position_in_characters(prepare, small_blocks):
    text = prose(999)
    data = prepare({"a.txt": text.replace("\n", "\r\n").encode("utf-8-sig")})
    a, b = int(0.8 * len(text)), int(0.9 * len(text))
    assert [list(data.texts(split)) for split in SPLITS] == [[text[:a]], [text[a:b]], [text[b:]]]
    assert (data.kind, data.is_one_text, data.classes, data.image_shape) == ("text", True, [], [])
    assert data.alphabet == "".join(sorted(set(text)))
    assert data.texts("test").nbytes == len(text[b:].encode())
    assert data.manifest["version"] == 3


@pytest.mark.parametrize("path", ["d", {"train": "d/train.txt", "val": "d/valid.txt"}])
def test_a_plain_file_for_each_split_is_one_text(prepare, path):
    data = prepare(
        {"d/train.txt": "0123456789", "d/valid.txt": "abc", "d/README.md": "x"}, path=path
    )
    assert [data.texts(split)[0] for split in SPLITS] == ["012345678", "abc", "9"]
    assert data.is_one_text


def test_long_documents_are_read_by_index_in_order_and_in_chunks(prepare):
    texts = [prose(words, words) for words in (3, 20_000, 5, 9, 15_000, 1)]
    files = {f"train/{n}.txt": text for n, text in enumerate(texts)} | {"v.txt": "v", "t.txt": "t"}
    data = prepare(files, path={"train": "train", "validation": "v.txt", "test": "t.txt"})
    train = data.texts("train")
    assert len(data.manifest["pieces"]["train-text"]["bytes"]) > len(texts)
    assert list(train) == [train[n] for n in range(-len(train), 0)] == texts
    chunks = list(train.chunks(500))
    assert "".join(text + "\0" * ends for text, ends in chunks) == "\0".join([*texts, ""])
    assert max(len(text.encode()) for text, _ in chunks) <= 500
    for (before, ends), (after, _) in pairwise(chunks):
        assert ends or (after[0] == " " and not (before[-1].isspace() or after[1].isspace()))
    same = prepare({"a.jsonl": jsonl((t, "a") for t in texts)}, out="same")
    digests = {
        t: d for s in SPLITS for t, d in zip(same.texts(s), same.texts(s).digests(), strict=True)
    }
    assert train.digests().tolist() == [digests[text] for text in texts]
    assert len(set(digests.values())) == len(texts)


FORMS = {
    "bom.csv": lambda: table().encode("utf-8-sig"),
    "crlf.csv": lambda: table(lineterminator="\n").replace("\n", "\r\n"),
    "excel.csv": lambda: ("sep=;\nTickets;\n;\n" + table(delimiter=";") + ";\n\n").encode("cp1252"),
    "utf16.tsv": lambda: table(header=("Text", "Label "), delimiter="\t").encode("utf-16"),
    "joined.csv": lambda: table(ROWS[:9]) + "\ufeff" + table(ROWS[9:]),
    "a.jsonl": lambda: jsonl(ROWS[:30]) + "\n" + jsonl(ROWS[30:]).rstrip(),
    "a.jsonl.gz": lambda: gzip.compress(
        jsonl((t.replace("\n", "\r\n"), c) for t, c in ROWS).encode()
    ),
    "a.parquet": parquet,
    "a.parquet.gz": lambda: gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_same_rows_in_any_form_have_one_fingerprint(prepare, small_blocks, name):
    plain = prepare({"plain.csv": table()}, out="plain")
    assert prepare({name: FORMS[name]()}).fingerprint == plain.fingerprint


def test_documents_keep_their_order_and_their_split(prepare, small_blocks):
    before = prepare({"a.csv": table()}, out="before")
    after = prepare({"a.csv": table([(f"new {n}", "a") for n in range(30)] + ROWS + ROWS)})
    assert sorted(row for split in SPLITS for row in rows_of(before, split)) == sorted(ROWS)
    for split in SPLITS:
        rows = rows_of(before, split)
        assert rows == [row for row in ROWS if row in rows]
        assert [row for row in rows_of(after, split) if row in ROWS] == rows + rows


def test_one_more_document_changes_few_pieces(prepare):
    rows = [(f"{n} {prose(20, n)} {n}", "a") for n in range(5000)]
    before = prepare({"a.jsonl": jsonl(rows)}).manifest["files"].values()
    after = prepare({"a.jsonl": jsonl([("one more", "a"), *rows])}).manifest["files"]
    pieces = [sums for name, sums in after.items() if "text" in name]
    assert len(pieces) > 30
    assert sum(sums not in before for sums in pieces) == 1


@pytest.mark.parametrize("seed", range(8))
def test_a_small_set_has_no_empty_split_and_trains_on_every_class(prepare, seed):
    rows = [(f"{seed} {n // 2}", label) for n, label in enumerate("aaaaaabb")]
    data = prepare({"a.csv": table(rows)}, validation=0.05 * (1 + seed), test=0.05 * (1 + seed))
    assert all(data.manifest["splits"].values())
    assert set(data.labels("train")) == {0, 1}
    assert sum(len(set(data.texts(split))) for split in SPLITS) == 4


def test_test_texts_that_stand_in_train_are_counted(prepare, small_blocks):
    files = {
        "a.csv": table(),
        "b.csv": table([*ROWS[:5], ("new", "a")]),
        "c.csv": table([("v", "a")]),
    }
    data = prepare(files, path={"train": "a.csv", "test": "b.csv", "validation": "c.csv"})
    assert data.to_json()["also_in_train"] == {"validation": 0, "test": 5}
    assert "5 of the 6 test texts also stand in train" in data.origin["warnings"][-1]


def test_class_folders_give_labels_as_in_imdb(prepare):
    folders = ["train/pos", "train/neg", "train/unsup", "test/pos", "test/neg"]
    files = {f"imdb/{f}/{n}.txt": f"{f} {n}" for f in folders for n in range(6)}
    data = prepare(files | {"imdb/train/urls.txt": "x", "imdb/train/pos/9.txt": ""}, path="imdb")
    assert data.classes == ["neg", "pos"]
    assert rows_of(data, "test") == [(f"test/{c} {n}", c) for c in data.classes for n in range(6)]
    assert len(data.origin["skipped"]) == 8


def test_columns_are_named_and_labels_are_not_guessed(prepare):
    rows = [(text, label, SPLITS[n % 3]) for n, (text, label) in enumerate(ROWS)]
    files = {"a.csv": table(rows, ("q", "category", "part"))}
    data = prepare(files, text_column="q", label_column="category", split_column="part")
    assert rows_of(data, "test") == ROWS[2::3]
    assert prepare(files, text_column="q").classes == []


def rows_in(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row[:2] for row in documents(name, Workspace(folder))]


@pytest.mark.parametrize("before", [0, 2000])
@pytest.mark.parametrize("texts", [['"I said no', "middle", 'he is 6"'], ['"Hi"', '"Great" film']])
def test_a_tsv_is_read_alike_wherever_its_quotes_are(tmp_path, small_blocks, before, texts):
    rows = [(text, "a") for text in ["plain"] * before + texts]
    lines = "".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *rows])
    assert rows_in(tmp_path, "a.tsv", lines) == rows
    assert rows_in(tmp_path, "a.tsv", lines + "last\ta\t\n\x1a") == [*rows, ("last", "a")]


@pytest.mark.parametrize("texts", [['say "hi"'] * 2 + ["code:\n\tx = 1"], ["two\nlines"]])
def test_a_quoted_tsv_may_have_line_breaks_in_its_last_column(tmp_path, texts):
    content = table([("a", text) for text in texts], header=("label", "text"), delimiter="\t")
    assert rows_in(tmp_path, "a.tsv", content) == [(text, "a") for text in texts]


def test_a_split_counts_though_the_first_object_has_none(prepare, small_blocks):
    rows = [{"text": f"note {n}"} for n in range(99)] + [{"text": "held", "split": "test"}]
    data = prepare({"a.jsonl": "\n".join(map(json.dumps, rows))})
    assert list(data.texts("test")) == ["held"]


@pytest.mark.parametrize(
    ("texts", "encoding"),
    [
        (["odd \ufffd", *["plain"] * 200, "café", "“hi”"], "utf-8"),
        (["plain", "café"], "cp1252"),
        (["für „Spaß“"], "cp1252"),
    ],
)
def test_only_bytes_that_are_not_utf_8_make_a_table_windows_1252(
    tmp_path, small_blocks, texts, encoding
):
    content = "\n".join(["text", *texts]).encode(encoding)
    assert [text for text, _ in rows_in(tmp_path, "a.csv", content)] == texts


def test_a_row_of_data_is_not_taken_for_the_header(tmp_path):
    found = rows_in(tmp_path, "a.csv", "text,category\nhello,a\nmessage,label\nbye,b\n")
    assert [text for text, _ in found] == ["hello", "message", "bye"]
    for title in ("Saved:,2026", "Document,Tickets", "Document,Tickets\nDate,2026\n"):
        assert rows_in(tmp_path, "a.csv", f"{title}\nlabel,text\na,hello\n") == [("hello", "a")]
    assert rows_in(tmp_path, "a.csv", "Saved:,2026\nid,text\n1,hello\n") == [("hello", None)]
    with pytest.raises(InputError, match="line 1: there is no column 'text'"):
        rows_in(tmp_path, "a.csv", "subject,type\nhello,news\ngood,review\nbye,news\n")


def test_quotes_are_text_in_a_tsv_without_quoting(prepare, tmp_path):
    (tmp_path / "a.tsv").write_text('sentence\tlabel\n"so" good\t1\n" odd\t\n')
    found = list(documents("a.tsv", Workspace(tmp_path)))
    assert found == [('"so" good', "1", "a.tsv", 2), ('" odd', None, "a.tsv", 3)]


def test_a_txt_file_is_a_table_only_if_it_has_the_named_column(tmp_path):
    (tmp_path / "a.txt").write_bytes("q\tid\r\nwhy?\t1\r\n".encode("utf-16"))
    (tmp_path / "b.txt").write_text("just words")
    found = documents(str(tmp_path), Workspace(tmp_path), text_column="q")
    assert [each.text for each in found] == ["why?", "just words"]


BAD = [
    ("a.txt", b"one\n" * 100 + b"tw\xe9 o", "a.txt, line 101, byte 402: the byte 0xe9 is not text"),
    ("a.txt", b"one\n\0", "a.txt, line 2: the byte 0x00 is not text"),
    ("a.txt", b" \n", "a.txt is empty"),
    ("a.txt", b"ab", "a.txt has a length of 2, which leaves the validation split empty"),
    ("a.csv", b"", "a.csv is empty"),
    ("a.csv", b"text,label\n", "a.csv is empty"),
    (
        "a.csv",
        b"id,q,a\n1,2,3\n",
        "a.csv, line 1: there is no column 'text'. It has 'id', 'q', 'a'",
    ),
    ("a.csv", b'text,label\n"a\nb",x\nc,\n', "a.csv, line 4: it has no label"),
    ("a.csv", b"id,label\n1,a\n", "a.csv, line 1: there is no column 'text'"),
    ("a.csv", b"text,label\n,a\n", "its column of texts is blank on every row"),
    ("a.csv", b"text,label\na,b,c\n", "a.csv, line 2: it has more cells"),
    ("a.csv", b'text,label\na,b\n"c,d\ne,f\n', "a.csv, line 3: a quote is not closed"),
    ("a.csv", b"text,label\n\xc3\xa9,b\n\xff,d\n", "a.csv, line 3, byte 16"),
    ("a.csv", b"text\na\na\nb\n", "too few different texts"),
    ("a.xlsx", b"PK\x03\x04", "a.xlsx is an archive or a workbook"),
    ("a.jsonl", jsonl() + "{oops\n", "a.jsonl, line 65: it is not JSON"),
    ("a.jsonl", jsonl() + '{"txet": "a"}\n', "a.jsonl, line 65: it has no key 'text'"),
    ("a.jsonl", jsonl() + '{"text": "a"}\n', "a.jsonl, line 65: it has no label"),
    ("a.jsonl", jsonl([*ROWS, ("\ud800", "a")]), "a.jsonl, line 65: its text is not valid"),
    ("a.jsonl", '{"text": ["a"]}', "a.jsonl, line 1: its text should be a string"),
    ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], r"a.txt.gz is truncated .* byte \d+"),
    ("a.parquet", b"PAR1\x15abc", "a.parquet is truncated or damaged"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[each[2] for each in BAD])
def test_bad_text_is_refused_with_its_place(prepare, small_blocks, name, content, message):
    with pytest.raises(InputError, match=message):
        prepare({name: content})


def test_a_class_that_train_lacks_is_refused_with_its_place(prepare):
    files = {"a.csv": table(), "b.csv": table([("x", "a"), ("y", "c")])}
    with pytest.raises(InputError, match=r"b\.csv, line 3: train has no text of its class"):
        prepare(files, path={"train": "a.csv", "test": "b.csv"})


def test_ids_are_the_same_in_any_form(prepare):
    data = prepare({"a.npy": npy(range(100), ">i8")}, "tokens", out="npy")
    assert [data.ids(s).tolist() for s in SPLITS] == [
        [*range(80)],
        [*range(80, 90)],
        [*range(90, 100)],
    ]
    assert data.manifest["largest_id"] == {"train": 79, "validation": 89, "test": 99}
    assert (data.kind, data.origin["files"]["test"]) == ("tokens", "a.npy")
    files = {f"{split}.bin": data.ids(split).astype("<u4").tobytes() for split in SPLITS}
    bare = prepare(
        files, "tokens", path={split: f"{split}.bin" for split in SPLITS}, dtype="uint32"
    )
    assert bare.fingerprint == data.fingerprint
    assert prepare({"a.npy": npy([2**16] * 10)}, "tokens").ids("test").tolist() == [2**16]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy([1] * 9 + [-3]), "a.npy, position 9: -3 is no token id"),
        (npy([1, 2.5] * 5), "a.npy, position 1: 2.5 is no token id"),
        (npy([2**31] * 10), "a.npy, position 0: 2147483648 is no token id"),
        (npy([[1, 2]] * 9), r"shape \(9, 2\)"),
        (npy(range(10))[:-1], "a.npy is truncated"),
        (npy([]), "a.npy is empty"),
        (b"\1\0" * 10, "give their `dtype`"),
    ],
    ids=range(7),
)
def test_bad_ids_are_refused_with_their_place(prepare, content, message):
    with pytest.raises(InputError, match=message):
        prepare({"a.npy": content}, "tokens")


def test_shakespeare_says_what_to_do_offline(prepare, monkeypatch):
    monkeypatch.delenv("MESHRUN_MIRROR", raising=False)
    with pytest.raises(OfflineError, match=r"holds shakespeare/input\.txt"):
        prepare({}, "shakespeare")


@pytest.mark.skipif(not (SHARED_DATA / "shakespeare").is_dir(), reason="no ../shared/data")
def test_shakespeare_is_its_file_as_a_text(prepare, monkeypatch):
    monkeypatch.setenv("MESHRUN_MIRROR", str(SHARED_DATA))
    data, file = prepare({}, "shakespeare", out="built-in"), SHARED_DATA / "shakespeare/input.txt"
    assert data.texts("test")[0] == file.read_text()[1_003_854:]
    assert len(data.alphabet) == 65
    assert data.fingerprint == prepare({}, path=str(file), validation=0.02).fingerprint


@pytest.mark.skipif(not (SHARED_DATA / "banking77").is_dir(), reason="no ../shared/data")
def test_banking77_keeps_its_test_rows_as_they_are(prepare):
    path = {split: str(SHARED_DATA / f"banking77/{split}.csv") for split in ("train", "test")}
    data = prepare({}, path=path, label_column="category")
    with (SHARED_DATA / "banking77/test.csv").open(encoding="utf-8") as stream:
        assert rows_of(data, "test") == list(map(tuple, csv.reader(stream)))[1:]
    assert len(data.classes) == 77


def test_a_bucket_gives_what_a_folder_gives(prepare, monkeypatch):
    import fsspec

    monkeypatch.delenv("MESHRUN_OFFLINE")
    files = {"train-0.parquet": parquet(), "test.jsonl.gz": gzip.compress(jsonl(ROWS[:9]).encode())}
    here = prepare({f"d/{name}": content for name, content in files.items()}, path="d", out="here")
    bucket = fsspec.filesystem("memory")
    bucket.pipe({f"/texts/{name}": content for name, content in files.items()})
    try:
        assert prepare({}, path="memory://texts").fingerprint == here.fingerprint
    finally:
        bucket.rm("/texts", recursive=True)
    assert here.manifest["splits"]["test"] == 9


def test_without_labels_no_file_and_no_row_is_left_out(prepare):
    files = {f"notes/{year}/{n}.md": f"note {n} of {year}" for year in (1, 2) for n in range(9)}
    files |= {"notes/top.md": "on top", "notes/rows.csv": table([("a row", "x"), ("blank", "")])}
    data = prepare(files, path="notes", label_column=False)
    assert (data.classes, sum(data.manifest["splits"].values())) == ([], 21)


def test_prose_is_taken_neither_for_an_archive_nor_for_a_table(prepare):
    prose = "x" * 256 + "mustard\nimages, text, and video\n" * 20
    assert prepare({"prose.txt": prose}, text_column="text").is_one_text
