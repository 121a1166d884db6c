"""Whatever happens to a cache, the data stays the same."""

import json
import random
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from itertools import product

import pytest

from meshrun.data.cache import open_cache
from meshrun.files import remove
from tests.photos import DAMAGE, album, write, zipped

VALUES = {f"key {number}": random.Random(number).randbytes(number) for number in range(1, 300)}


def fill(folder):
    """Returns how many values had to be put in."""
    with open_cache(folder) as cache:
        found = {key: cache.get(key) for key in VALUES}
        assert all(value in (None, VALUES[key]) for key, value in found.items())
        for key in (absent := [key for key, value in found.items() if value is None]):
            cache[key] = VALUES[key]
    return len(absent)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["values", "index.sqlite"])
def test_a_damaged_entry_is_absent_until_it_is_put_in_again(tmp_path, file, damage):
    fill(tmp_path)
    DAMAGE[damage](tmp_path / file)
    assert fill(tmp_path) > 0
    assert fill(tmp_path) == 0


@pytest.mark.heavy
def test_no_changed_byte_of_the_index_gives_a_wrong_value_or_an_error(tmp_path):
    fill(tmp_path)
    index, values = ((tmp_path / name).read_bytes() for name in ("index.sqlite", "values"))
    chance = random.Random(0)
    header_and_schema = [*range(16, 100, 6), *range(3950, 4096, 12)]
    for at in header_and_schema + chance.sample(range(len(index)), 15):
        (tmp_path / "index.sqlite").write_bytes(index[:at] + b"\xf3" + index[at + 1 :])
        (tmp_path / "values").write_bytes(values)
        fill(tmp_path)


def test_values_without_checksums_are_dropped(tmp_path):
    (tmp_path / "values").write_bytes(b"?")
    with closing(sqlite3.connect(tmp_path / "index.sqlite")) as index, index:
        index.execute("CREATE TABLE places (key TEXT PRIMARY KEY, start, size)")
        index.execute("INSERT INTO places VALUES ('key 1', 0, 1)")
    assert fill(tmp_path) == len(VALUES)
    assert (tmp_path / "values").read_bytes() == b"".join(VALUES.values())


@pytest.mark.parametrize("gone", ["values", "index.sqlite", ""])
def test_it_may_be_deleted_and_filled_again_under_one_who_has_it_open(tmp_path, gone):
    with open_cache(folder := tmp_path / "cache") as cache:
        cache["mine"] = b"before"
        cache.flush()
        remove(folder / gone)
        fill(folder)
        assert cache.get("mine") in (None, b"before")
        cache["mine"] = b"after"
    assert fill(folder) == 0


@pytest.mark.heavy
def test_processes_that_mend_and_fill_it_at_once_lose_nothing(tmp_path):
    code = """
import pathlib, sys
from meshrun.data.cache import open_cache
for line in sys.stdin:
    with open_cache(pathlib.Path(line.strip())) as cache:
        for key in (sys.argv[1] + letter for letter in "abc"):
            assert cache.get(key) is None
            cache[key] = key.encode() * 999
            cache.flush()
    print("done", flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", code, name], **pipes))
            for name in "1234"
        ]
        for attempt in range(60):  # they overlap in only some
            (folder := tmp_path / str(attempt)).mkdir()
            (folder / "index.sqlite").write_bytes(b"damaged" * 999)
            for process in processes:
                print(folder, file=process.stdin, flush=True)
            assert [process.stdout.readline() for process in processes] == ["done\n"] * 4
            with open_cache(folder) as cache:
                for key in map("".join, product("1234", "abc")):
                    assert cache.get(key) == key.encode() * 999


@pytest.mark.parametrize(
    ("source", "pattern"),
    [("photos", "decoded/*/*"), ("photos", "checksums/*"), ("photos.zip", "unpacked/*/*")],
)
def test_damage_to_a_cache_changes_no_fingerprint(bare, prepare, monkeypatch, source, pattern):
    monkeypatch.setattr("meshrun.data.storage.local._SETTLING_SECONDS", -1)
    write(bare.root / "photos", album(range(6)))
    zipped(bare.root / "photos.zip", album(range(6)))
    clean = prepare(path=source)
    signature, files = clean.origin["signature"], sorted(bare.state("").glob(pattern))
    assert len(files) >= 2
    for file in files:
        for damage in DAMAGE.values():
            damage(file)
            remove(clean.folder)
            if source == "photos.zip":
                remove(bare.state("decoded"))
            data = prepare(path=source)
            assert (data.fingerprint, data.origin["signature"]) == (clean.fingerprint, signature)


def test_an_edit_that_leaves_a_packs_index_readable_is_seen(bare, prepare, monkeypatch):
    monkeypatch.setattr("meshrun.data.storage.local._SETTLING_SECONDS", -1)
    clean = prepare(path=zipped(bare.root / "a.zip", album(range(6)))).fingerprint
    (index,) = bare.state("unpacked").glob("*/index.json")
    index.write_text(index.read_text().replace("cat/1", "dog/9"))
    assert prepare(path="a.zip").fingerprint == clean

    index.write_text(index.read_text().replace("cat/1", "dog/9"))
    about = json.loads(index.with_name("about.json").read_text())
    del about["checksum"]  # as the first release wrote it
    index.with_name("about.json").write_text(json.dumps(about))
    assert prepare(path="a.zip").fingerprint == clean
