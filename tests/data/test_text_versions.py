"""Text in DVC: recorded, noticed when it changes, and restored."""

import json

import pytest

import meshrun
from meshrun.data.dataset import load_dataset
from meshrun.versioning.datasets import signature

PARAMS = """\
datasets:
  own: {source: text, path: {train: a.jsonl, test: b.jsonl}}
"""


def lines(numbers):
    records = ({"text": f"ticket {n} says " + f"{n * n:x} " * 20, "label": n % 3} for n in numbers)
    return "".join(json.dumps(record) + "\n" for record in records)


def prepared(name="own"):
    return meshrun.prepare(meshrun.load_dataset(name))


@pytest.mark.heavy
def test_a_new_text_adds_little_to_the_cache_and_the_old_version_comes_back(
    new_workspace, monkeypatch
):
    shell = new_workspace(PARAMS)
    monkeypatch.chdir(shell.root)

    def cached():
        return sum(file.stat().st_size for file in shell.root.glob(".dvc/cache/files/md5/*/*"))

    (shell.root / "a.jsonl").write_text(lines(range(20_000)))
    (shell.root / "b.jsonl").write_text(lines(range(19_990, 20_090)))
    first, before = shell.json("prepare", "own"), cached()
    assert (first["kind"], first["classes"]) == ("text", ["0", "1", "2"])
    assert first["splits"]["test"] == 100
    assert 0 < first["also_in_train"]["test"] <= 10
    assert prepared().origin["signature"] == signature(load_dataset("own"))

    (shell.root / "a.jsonl").write_text(lines([30_000, *range(20_000)]))
    assert prepared().fingerprint != first["fingerprint"]
    assert before < cached() < 1.1 * before

    with (shell.root / "params.yaml").open("a") as stream:
        stream.write(f"  old: {{source: dvc, hash: {first['dvc_hash']}}}\n")
    old = prepared("old")
    assert old.fingerprint == first["fingerprint"]
    assert old.texts("test")[0].startswith("ticket 19990 ")
