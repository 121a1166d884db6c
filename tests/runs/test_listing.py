"""`meshrun runs`."""

import shutil

import pytest

import meshrun
from meshrun.formats.run_folder import RunFolder
from meshrun.reports import inventory
from meshrun.runs.locking import claim
from tests.runs.recorded import cut_short, edit, run_id, set_keys, set_scores
from tests.workspaces import Shell, read


def by_folder(*arguments):
    return {row["run_dir"]: row for row in meshrun.list_runs(*arguments)}


def table(recorded, most=None, **options):
    return inventory.runs(meshrun.list_runs(**options), recorded.root, options.get("sort"), most)


def test_a_row_has_the_runs_figures_its_size_and_the_settings_that_differ(recorded):
    set_keys(first := recorded.own[0], optimizer={"name": "sgd"}, batch_size=4, average=0.9)
    (recorded.root / "runs/link").symlink_to(first)
    (first / "photos").symlink_to(recorded.root / "photos")
    rows = by_folder("own")
    assert list(rows) == [str(run) for run in reversed(recorded.own)]
    row, result = rows[str(first)], read(first / "result.json")
    assert (row["status"], row["mlflow_run_id"]) == ("FINISHED", run_id(first))
    for name in ("steps", "validation_accuracy", "test_accuracy", "images_per_second"):
        assert row["metrics"][name] == result[name]
    changed = {"batch_size": 4, "optimizer.name": "sgd", "average": 0.9}
    assert row["settings"] == changed | {"stop_at_step": None}
    files = [path for path in first.rglob("*") if path.is_symlink() or path.is_file()]
    assert row["bytes"] == sum(path.lstat().st_size for path in files)


def test_a_run_is_running_only_while_its_command_lives(recorded):
    cut_short(run := recorded.own[0], steps=1000)
    with claim(RunFolder(run)):
        assert by_folder()[str(run)]["status"] == "RUNNING"
    row = by_folder()[str(run)]
    assert (row["status"], row["metrics"]["validation_accuracy"]) == ("KILLED", 1)
    assert "test_accuracy" not in row["metrics"]


def test_the_command_changes_nothing_and_loads_no_heavy_library(recorded):
    cut_short(run := recorded.own[0])
    (marker := recorded.workspace.state("open") / "id.json").parent.mkdir(exist_ok=True)
    marker.write_text(f'{{"run_dir": "{run}", "store": "mlflow.db"}}')
    (recorded.own[1] / "mlflow.json").write_text("[")
    before = recorded.files()
    done = Shell(recorded.root).run("meshrun", "runs", PYTHONPROFILEIMPORTTIME="1")
    assert "KILLED" in done.stdout
    assert recorded.files() == before
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"mlflow", "numpy", "filelock", "rich"}


def test_a_damaged_folder_does_not_stop_the_list(recorded):
    (recorded.own[0] / "run.json").write_bytes(b"\xff")
    edit(recorded.own[1] / "run.json", created="yesterday")
    edit(recorded.own[2] / "run.json", hardware=3)
    (recorded.own[3] / "events.jsonl").write_bytes(b'{"event": "status", \xff\n' * 999)
    (recorded.built_in[0] / "events.jsonl").unlink()
    statuses = [by_folder()[str(run)]["status"] for run in (*recorded.own, *recorded.built_in)]
    assert statuses == ["DAMAGED"] * 3 + ["KILLED"] * 2 + ["FINISHED"] * 2
    assert f"{recorded.own[0]}/run.json is damaged" in table(recorded)


def test_sorting_puts_the_best_first_and_runs_without_the_metric_last(recorded):
    for run, loss in zip(recorded.own[:3], (0.2, 0.1, 0.3), strict=True):
        set_scores(run, validation_loss=loss, validation_accuracy=loss)
    for metric, order in [("validation_loss", [1, 0, 2, 3]), ("validation_accuracy", [3, 2, 0, 1])]:
        rows = meshrun.list_runs("own", sort=metric)
        assert [row["run_dir"] for row in rows] == [str(recorded.own[at]) for at in order]
    with pytest.raises(meshrun.InputError, match="Did you mean 'test_accuracy'"):
        meshrun.list_runs(sort="test_acuracy")
    with pytest.raises(meshrun.InputError, match="Did you mean 'own'"):
        meshrun.list_runs("onw")


def test_the_table_nests_a_studys_runs_is_cut_short_and_keeps_text_on_its_line(recorded):
    study, children = recorded.study(recorded.own[:2])
    set_keys(children[0], class_weight="[red]\n\x1b[2J")
    rows = by_folder("own")
    assert (rows[str(study)]["study"], rows[str(children[0])]["parent"]) == ("compare", str(study))
    assert 0 < rows[str(study)]["bytes"] < rows[str(children[0])]["bytes"] / 10
    lines = table(recorded, experiment="own").splitlines()
    assert [line[:10] for line in lines[-3:]] == ["own-compar", "  01-child", "  02-child"]
    assert r"[red]\n\x1b[2J" in lines[-2]
    assert table(recorded, 2, experiment="own").endswith("and 3 more, which --all lists")


def test_without_runs_it_says_how_to_make_one(recorded):
    shutil.rmtree(recorded.root / "runs")
    assert meshrun.list_runs("own") == []
    assert "meshrun train" in table(recorded)


def test_a_second_process_measures_the_same_sizes(recorded, monkeypatch):
    alone = meshrun.list_runs()
    monkeypatch.setattr("meshrun.workflows.listing._MANY", 1)
    monkeypatch.setattr("meshrun.workflows.listing.folder_size", None)
    assert meshrun.list_runs() == alone
