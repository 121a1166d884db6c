"""Every kind of reference finds its run, in every command that takes one."""

import logging
import shutil
from pathlib import Path

import pytest

import meshrun
from meshrun.runs.saved_model import open_saved_model
from tests.runs.recorded import cut_short, edit, run_id, set_keys, set_scores
from tests.workspaces import Shell, read


def folder_of(reference):
    return Path(meshrun.find_run(reference)["run_dir"])


def test_folders_ids_prefixes_and_model_uris_name_the_same_run(recorded):
    run, own = recorded.own[-1], run_id(recorded.own[-1])
    model_id = recorded.mlflow().get_run(own).outputs.model_outputs[0].model_id
    references = [run, f"runs/{run.name}", run.name, run / "model.keras", own, own[:5].upper()]
    references += [f"runs:/{own}", f"runs:/{own}/model", f"models:/{model_id}"]
    references += ["models:/own/1", "models:/own@champion"]
    for reference in references:
        assert folder_of(reference) == run
        with open_saved_model(reference, None) as model:
            assert (model.run_name, model.mlflow_run_id, model.run_dir) == (run.name, own, run)

    shutil.rmtree(run)
    for reference in references[4:]:
        found = meshrun.find_run(reference)
        assert (found["run_dir"], found["mlflow_run_id"], found["name"]) == (None, own, run.name)
    with open_saved_model(own[:5], None) as model:
        assert (model.run_name, model.mlflow_run_id, model.run_dir) == (run.name, own, None)


def test_a_folder_wins_and_is_taken_from_the_base(recorded, tmp_path):
    shutil.copytree(recorded.own[0], tmp_path / "latest")
    with open_saved_model("latest", None, base=tmp_path) as model:
        assert model.run_dir == tmp_path / "latest"
    with open_saved_model("latest", None) as model:
        assert model.run_dir == recorded.built_in[-1]


def test_an_ambiguous_prefix_lists_its_matches_also_those_of_mlflow_alone(recorded):
    here, gone = recorded.own[:2]
    stored = run_id(gone)
    edit(here / "mlflow.json", run_id=stored[:6] + "0" * 26)
    shutil.rmtree(gone)
    with pytest.raises(meshrun.InputError, match="is ambiguous") as error:
        meshrun.find_run(stored[:6])
    assert f"{run_id(here)}  {here}" in str(error.value)
    assert f"{stored}  {gone.name}, only in MLflow" in str(error.value)


def test_latest_is_the_newest_run_that_finished_with_a_model(recorded, caplog):
    caplog.set_level(logging.INFO, "meshrun")
    cut_short(recorded.built_in[2])
    (recorded.built_in[1] / "run.json").write_text("{")
    assert folder_of("latest") == recorded.built_in[0]
    assert f"latest is {recorded.built_in[0]}" in caplog.text


def test_best_goes_by_the_newest_runs_monitor_on_its_data_and_never_by_test(recorded, caplog):
    caplog.set_level(logging.INFO, "meshrun")
    _, (lowest_loss, tied) = recorded.study(recorded.own[:2])
    accurate, newest = recorded.own[2:]
    scores = {lowest_loss: (0.1, 0.7), tied: (0.3, 0.9), accurate: (0.2, 0.9), newest: (0.4, 0.8)}
    for run, (loss, accuracy) in scores.items():
        set_scores(run, validation_loss=loss, validation_accuracy=accuracy, test_accuracy=loss)
    assert folder_of("best:own") == lowest_loss
    set_keys(newest, monitor="validation_accuracy")
    assert folder_of("best:own") == accurate

    edit(accurate / "run.json", data=read(accurate / "run.json")["data"] | {"fingerprint": "x"})
    assert folder_of("best:own") == tied
    assert "leaves out 1 on other data" in caplog.text


def test_runs_that_recorded_no_loss_are_ranked_by_accuracy(recorded):
    set_scores(recorded.built_in[1], validation_loss=9)
    assert folder_of("best:built-in") == recorded.built_in[0]


def test_runs_whose_losses_are_defined_differently_are_ranked_by_accuracy(recorded):
    set_keys(recorded.own[0], label_smoothing=0.3)
    for at, run in enumerate(recorded.own):
        set_scores(run, validation_loss=1 - at / 10, validation_accuracy=1 - at / 10)
    assert folder_of("best:own") == recorded.own[0]


def test_what_names_no_run_says_what_would(recorded):
    for reference, fragment in [
        ("own", "best:own"),
        ("best:onw", "Did you mean 'own'"),
        ("", "`meshrun runs`"),
        ("x" * 5000, "`meshrun runs`"),
        ("abcdef", "no MLflow run id"),
        ("f" * 32, "not found"),
        ("models:/own/7", "not found"),
        ("models:/own@nobody", "nobody"),
    ]:
        with pytest.raises(meshrun.InputError, match=fragment):
            meshrun.find_run(reference)


def test_latest_needs_a_run_and_a_workspace(bare):
    with pytest.raises(meshrun.InputError, match="has finished with a model"):
        meshrun.find_run("latest")
    bare.params.unlink()
    with pytest.raises(meshrun.InputError, match="meshrun init"):
        meshrun.export("latest", "out")


@pytest.mark.heavy
@pytest.mark.full
def test_each_command_takes_them(recorded):
    shell, run = Shell(recorded.root), recorded.built_in[-1]
    photo = next(recorded.root.glob("photos/*/*"))
    assert shell.json("predict", "latest", photo) == shell.json("predict", run, photo)
    assert shell.json("evaluate", run_id(run)[:6], "--dataset=pets")["accuracy"] > 0.5
    assert "model.keras" in shell.json("export", "best:own", "--out=exported")["files"]
    assert shell.json("report", "latest", "models:/own@champion", run.name)["runs"]
    assert shell.json("restore", "latest")["name"] == f"restored-{run_id(run)[:8]}"
    (run / "mlflow.json").unlink()
    assert [each["run_dir"] for each in shell.json("sync", "latest")["delivered"]] == [str(run)]
