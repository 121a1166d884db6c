"""`meshrun clean` frees what it says, and nothing that is still needed."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import meshrun
from meshrun.cache_files import write_cached_json
from meshrun.formats.run_folder import RunFolder
from meshrun.reports import inventory
from meshrun.runs import removal
from meshrun.runs.cleanup import sync
from meshrun.runs.locking import claim
from meshrun.services.servers import free_port
from tests.runs.recorded import cut_short, edit, run_id
from tests.tracking.stores import mlflow_server
from tests.workspaces import Shell, all_gone, descendants, events, wait_for


def kept(result):
    return {Path(each["path"]): each["reason"] for each in result["kept"]}


def removed(result):
    return set(map(Path, result["removed"]))


def test_it_shows_what_would_go_and_with_yes_frees_exactly_that(recorded):
    first, own = recorded.own[0], run_id(recorded.own[0])
    (recorded.root / "backup.keras").hardlink_to(first / "model.keras")
    (first / "trace.zip").hardlink_to(recorded.own[1] / "plan.png")
    before = recorded.files()
    assert meshrun.clean(yes=True)["removed"] == []
    shown = meshrun.clean(keep=1)
    assert (shown["removed"], shown["freed_bytes"], recorded.files()) == ([], 0, before)
    assert all(shown["usage"].values())
    assert "Add --yes" in inventory.cleaning(shown, recorded.root, done=False)

    result = meshrun.clean(keep=1, yes=True)
    assert result["removed"] == [each["path"] for each in shown["chosen"]]
    assert set(recorded.root.glob("runs/*")) == {recorded.own[-1], recorded.built_in[-1]}
    assert len(list(recorded.root.glob("mlartifacts/*/models/*"))) == 2
    gone = before.keys() - recorded.files().keys() - {first / "model.keras", first / "trace.zip"}
    assert result["freed_bytes"] == shown["chosen_bytes"] == sum(map(before.get, gone))

    logged = recorded.mlflow().get_run(own)
    assert logged.data.metrics["test_accuracy"] and "model_removed" in logged.data.tags
    assert meshrun.report(own, "report.html")["runs"]
    for reference in (own, f"models:/{logged.outputs.model_outputs[0].model_id}"):
        with pytest.raises(meshrun.InputError, match="was removed by `meshrun clean`"):
            meshrun.export(reference, "out")


@pytest.mark.parametrize("concluded", [False, True])
def test_what_a_sweep_starts_from_stays_until_it_has_concluded(recorded, concluded):
    start, sweep = recorded.own[0], recorded.root / "runs/own-sweep-1"
    origins = {"best:own": {"reference": run_id(start)}}
    state = {"version": 1, "origins": origins, "concluded": concluded}
    write_cached_json(sweep / "trials.json", state)
    result = meshrun.clean(start, yes=True)
    assert start.exists() != concluded
    assert concluded or "the unfinished sweep own-sweep-1" in kept(result)[start]


def test_runs_that_are_needed_stay_even_if_named(recorded):
    by_id, start, running, champion = recorded.own
    lost_receipt, of_a_variant = recorded.built_in[2], recorded.built_in[0]
    client, elsewhere = recorded.mlflow(), recorded.built_in[1]
    model = client.get_logged_model(client.get_run(run_id(by_id)).outputs.model_outputs[0].model_id)
    client.create_registered_model("mine")
    client.create_model_version("mine", model.artifact_location)
    (lost_receipt / "mlflow.json").unlink()
    edit(elsewhere / "mlflow.json", store="http://127.0.0.1:1")
    starts = {"experiments": {"next": {"init_from": run_id(start)[:7]}, "bad": {"init_from": "x"}}}
    starts["variants"] = {"v": {"init_from": f"runs/{of_a_variant.name}"}}
    recorded.workspace.params.write_text(json.dumps(starts))
    with claim(RunFolder(running)):
        before = recorded.files()
        result = meshrun.clean([*recorded.own, *recorded.built_in], caches=True, yes=True)
        assert meshrun.clean(checkpoints=True, yes=True)["removed"] == []
    assert (result["removed"], recorded.files()) == ([], before)
    for path, fragment in [
        (by_id, "registered, as models:/mine/1"),
        (champion, "registered, as models:/own/1"),
        (lost_receipt, "registered, as models:/built-in/1"),
        (start, "experiments.next.init_from"),
        (of_a_variant, "variants.v.init_from"),
        (running, "it is running"),
        (elsewhere, "http://127.0.0.1:1"),
        (recorded.root / ".meshrun/decoded", "is running"),
    ]:
        assert fragment in kept(result)[path]


def test_undelivered_damaged_and_outside_runs_go_only_if_named(recorded, tmp_path):
    undelivered, damaged, outside, _ = recorded.own
    edit(undelivered / "mlflow.json", offset=10)
    (damaged / "run.json").write_text("{")
    outside = outside.rename(tmp_path / "out")
    recorded.workspace.state("elsewhere").mkdir(exist_ok=True)
    (recorded.workspace.state("elsewhere") / "id").symlink_to(outside)
    result = meshrun.clean(keep=0, yes=True)
    assert removed(result) == set(recorded.built_in[:2])
    assert all(
        "ame it to remove it" in kept(result)[run] for run in (undelivered, damaged, outside)
    )
    assert len(meshrun.clean([undelivered, damaged, outside], yes=True)["removed"]) == 3
    assert not outside.exists()


def test_the_users_files_stay_and_no_link_is_followed(recorded, tmp_path):
    run, linked, shared, _ = recorded.own
    linked.symlink_to(linked.rename(tmp_path / "moved"))
    (shared / "checkpoints").symlink_to((shared / "checkpoints").rename(tmp_path / "scratch"))
    cache = recorded.root / ".meshrun/shapes"
    cache.symlink_to(cache.rename(tmp_path / "cache"))
    mine = [run / name for name in ("notes.txt", "report.html", "code/a.py", "checkpoints/a/b")]
    for path in (*mine, recorded.root / "runs/mine/model.keras", recorded.root / "runs/a.txt"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = {path for path in tmp_path.rglob("*") if path.is_file()}
    result = meshrun.clean(keep=0, caches=True, yes=True)
    assert "symbolic link" in kept(result)[linked]
    assert {path for path in run.rglob("*") if path.is_file()} == set(mine)
    assert not (recorded.root / ".meshrun/decoded").exists()
    ours = (*removed(result), *(recorded.root / "mlartifacts").glob("*/models"))
    assert all(any(map(path.is_relative_to, ours)) for path in before if not path.exists())

    foreign = shutil.copytree(recorded.built_in[-1], tmp_path / "foreign")
    for reference, fragment in [(linked, "symbolic link"), (foreign, "no run of this workspace")]:
        with pytest.raises(meshrun.InputError, match=fragment):
            meshrun.clean(reference, yes=True)


def test_a_study_is_counted_apart_and_goes_whole_unless_it_runs_or_holds_a_needed_run(recorded):
    study, children = recorded.study(recorded.own[:2])
    with claim(RunFolder(study)):
        assert kept(meshrun.clean(study))[children[0]] == "its study is running"
    assert [each["path"] for each in meshrun.clean(keep=2)["chosen"]] == [str(recorded.built_in[0])]
    assert removed(meshrun.clean(study, yes=True)) == {study, *children}
    assert not study.exists()

    _, (trial,) = recorded.study(recorded.built_in[:1], "sweep", "KILLED")
    assert "sweep has not ended" in kept(meshrun.clean(trial))[trial]

    study, (plain, champion) = recorded.study(recorded.own[2:])
    result = meshrun.clean(study, yes=True)
    assert (removed(result), set(kept(result))) == ({plain}, {study, champion})


def test_only_finished_runs_lose_their_checkpoints_and_nothing_else(recorded):
    finished, killed, stopped, _ = recorded.own
    cut_short(killed)
    (finished / "checkpoints/initial.npz").write_text("weights")
    before = recorded.files()
    result = meshrun.clean(checkpoints=True, yes=True)
    assert removed(result) == {run / "checkpoints" for run in (finished, recorded.built_in[0])}
    assert all("--resume needs" in kept(result)[run / "checkpoints"] for run in (killed, stopped))
    assert "cannot train it further" in result["notes"][0]
    after = recorded.files()
    assert after == {p: n for p, n in before.items() if not removed(result) & set(p.parents)}
    assert result["freed_bytes"] == sum(before.values()) - sum(after.values())


def test_a_model_stays_in_mlflow_while_a_copy_of_its_folder_does_and_goes_without_one(recorded):
    run, own = recorded.own[0], run_id(recorded.own[0])
    copy = shutil.copytree(run, run.with_name("copy"))
    meshrun.clean(run, yes=True)
    assert meshrun.export(f"runs:/{own}/model", "out")["files"]
    shutil.rmtree(copy)
    result = meshrun.clean(own, yes=True)
    assert result["removed"] == [f"runs:/{own}/model"] and result["freed_bytes"]


def test_a_model_that_is_registered_after_an_interrupted_removal_stays(recorded, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    run, own = recorded.own[0], run_id(recorded.own[0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(removal, "_remove_files", interrupt)
        meshrun.clean(run, yes=True)
    assert meshrun.clean()["chosen"][0]["kind"] == "leftovers"
    recorded.mlflow().create_model_version("own", f"runs:/{own}/model", own)
    assert meshrun.clean(run, yes=True)["freed_bytes"]
    assert not run.exists()
    assert meshrun.export(f"runs:/{own}/model", "out")["files"]


@pytest.mark.parametrize("broken", ["mlflow.db", "params.yaml", "server"])
def test_nothing_goes_while_it_is_unknown_what_is_needed(recorded, monkeypatch, broken):
    if broken == "server":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{free_port()}")
        edit(recorded.own[0] / "mlflow.json", store=uri)
    else:
        (recorded.root / broken).write_text("{" * 999)
    before = recorded.files()
    assert "No run can be removed" in meshrun.clean(keep=0)["notes"][0]
    with pytest.raises(meshrun.MeshrunError, match="nothing was removed"):
        meshrun.clean(keep=0, caches=True, yes=True)
    assert recorded.files() == before


def test_keep_is_no_negative_number(bare):
    with pytest.raises(meshrun.InputError, match="--keep"):
        meshrun.clean(keep=-1, yes=True)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "stride"),
    [
        pytest.param({"keep": 0, "caches": True}, 17, id="runs-sampled"),
        pytest.param({"keep": 0, "caches": True}, 1, id="runs", marks=pytest.mark.full),
        pytest.param({"checkpoints": True}, 1, id="checkpoints", marks=pytest.mark.full),
    ],
)
def test_a_kill_at_any_step_leaves_whole_runs_and_the_next_clean_finishes(
    recorded, options, stride
):
    for run in (*recorded.own[2:], *recorded.built_in[1:]):
        shutil.rmtree(run)
    recorded.own[0].joinpath("notes.txt").write_text("mine")
    recorded.study(recorded.own[1:2])
    sync(recorded.workspace)
    program = Path(__file__).with_name("killed_clean.py")
    done = Shell(recorded.root).run(sys.executable, program, json.dumps(options), stride)
    assert int(done.stdout) > 5


@pytest.mark.heavy
def test_a_real_run_is_kept_while_it_runs_and_closed_in_mlflow_once_it_has_died(new_workspace):
    shell = new_workspace()
    with shell.start(
        "meshrun", "train", "tiny", "--set=epochs=99999", "--set=devices=1"
    ) as process:
        (folder,) = wait_for(lambda: list(shell.root.glob("runs/*")))
        wait_for(lambda: events(folder, "epoch") and (folder / "mlflow.json").exists())
        assert shell.json("runs")[0]["status"] == "RUNNING"
        assert kept(shell.json("clean", folder, "--yes")) == {folder: "it is running"}
        children = descendants(process)
        process.kill()
    wait_for(lambda: all_gone(children))
    own = run_id(folder)
    assert shell.json("runs")[0]["status"] == "KILLED"
    assert "Freed" in shell.run("meshrun", "clean", "--keep=0", "--yes").stdout
    assert not folder.exists()
    assert shell.mlflow().get_run(own).info.status == "KILLED"


@pytest.mark.heavy
@pytest.mark.full
def test_every_file_that_runs_and_studies_write_is_known_as_meshruns(new_workspace):
    shell = new_workspace()
    shell.run("meshrun", "train", "tiny", "--profile", "--set=processes=2", "--set=devices=2")
    shell.run("meshrun", "compare", "tiny", "--vary=batch_size=24,9999")
    shell.run("meshrun", "sweep", "tiny", "--vary=seed=1,2", "--trials=2", "--set=init_from=latest")
    shell.run("meshrun", "verify", "tiny", "--engines=jax", "--devices=1,2")
    assert len(shell.json("clean", "--keep=0", "--yes")["removed"]) > 6
    assert [*shell.root.glob("runs/**/*"), *shell.root.glob("mlartifacts/*/models/*")] == []


@pytest.mark.heavy
@pytest.mark.full
def test_nothing_is_deleted_on_a_teams_server(recorded, tmp_path, monkeypatch):
    plain, registered = recorded.own[:2]
    with mlflow_server(tmp_path, tmp_path / "artifacts") as port:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        sync(recorded.workspace, [plain, registered])
        client, own = recorded.mlflow(), run_id(plain)
        client.create_registered_model("own")
        client.create_model_version("own", f"runs:/{run_id(registered)}/model", run_id(registered))
        result = meshrun.clean(keep=0, yes=True)
        assert removed(result) == {plain}
        assert "Nothing is deleted from MLflow" in result["notes"][0]
        assert meshrun.export(own[:6], "out")["files"]
