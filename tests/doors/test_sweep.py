"""`meshrun sweep`, with real workers and MLflow."""

import json
import signal
from pathlib import Path

import pytest

import meshrun
from meshrun.config import yaml_text
from tests.doors.test_init_from import IN_KERAS
from tests.workspaces import PARAMS, all_gone, descendants, events, read, wait_for

pytestmark = pytest.mark.heavy
SETTINGS = ["--set=devices=1", "--set=steps=12", "--set=validate_every=3", "--set=model.dropout=0"]
SEARCH = [
    *("sweep", "tiny", "--trials=9", "--seed=3", *SETTINGS, "--set=checkpoint_every=4"),
    *(
        "--vary=optimizer.learning_rate=1e-7,1e-6,0.003,0.01,0.02,1e30",
        "--vary=optimizer.momentum=0.5..0.9",
    ),
]


@pytest.fixture(scope="module")
def shell(new_workspace):
    return new_workspace(PARAMS, prefect_database=True)


@pytest.fixture(scope="module")
def swept(shell):
    return shell.json(*SEARCH)


def outcomes(result):
    return [(each["settings"], each["status"], each["score"]) for each in result["trials"]]


def test_it_chooses_on_validation_and_tests_the_winner_alone(shell, swept):
    trials, best = swept["trials"], swept["best"]
    assert {"ok", "pruned", "diverged"} == {each["status"] for each in trials}
    assert best["score"] == min(each["score"] for each in trials if each["status"] == "ok")
    assert best["result"]["validation_loss"] == best["score"]
    tested = [each["number"] for each in trials for _ in events(each["run_dir"], "evaluated")]
    assert tested == [best["number"]]
    assert all(each["metrics"]["steps"] < 12 for each in trials if each["status"] == "pruned")
    assert not list(Path(swept["run_dir"]).glob("*/checkpoints"))

    assert (
        meshrun.find_run("latest", workspace=meshrun.Workspace(shell.root))["run_dir"]
        == best["run_dir"]
    )

    runs = [shell.mlflow().get_run(each["mlflow_run_id"]).data for each in trials]
    assert {run.tags["mlflow.parentRunId"] for run in runs} == {swept["mlflow_run_id"]}
    assert [at for at, run in enumerate(runs, 1) if "test_accuracy" in run.metrics] == tested
    assert shell.mlflow().get_run(swept["mlflow_run_id"]).info.status == "FINISHED"
    page = Path(swept["report"]).read_text()
    assert page.count("<g><title>trial") == 3 * len(trials)
    assert "validation loss against optimizer.momentum" in page


def test_trials_share_one_compiled_step_and_the_lines_give_the_winner_again(shell, swept):
    reused = [events(each["run_dir"], "compiled")[0].get("reused") for each in swept["trials"]]
    assert reused == [None] + [True] * 8
    params = yaml_text.parse(PARAMS, "")
    params["experiments"]["tiny"] |= yaml_text.parse("\n".join(swept["lines"]), "")
    (shell.root / "params.yaml").write_text(json.dumps(params))
    again = shell.json("train", "tiny")
    (shell.root / "params.yaml").write_text(PARAMS)
    assert again["weights_sha256"] == swept["best"]["result"]["weights_sha256"]


@pytest.mark.parametrize(
    ("ending", "again"),
    [
        (signal.SIGKILL, SEARCH),
        pytest.param(signal.SIGINT, ["sweep", "tiny", "--resume"], marks=pytest.mark.full),
    ],
)
def test_interrupted_it_goes_on_to_the_same_trials(shell, swept, ending, again):
    before = set((shell.root / "runs").iterdir())

    def fifth_trial():
        new = set((shell.root / "runs").iterdir()) - before
        return [folder for folder in new if (folder / "05-trial/run.json").exists()]

    with shell.start("meshrun", *SEARCH) as process:
        (folder,) = wait_for(fifth_trial)
        workers, first = descendants(process), read(folder / "01-trial/run.json")
        process.send_signal(ending)
        process.wait()
    wait_for(lambda: all_gone(workers))
    refused = shell.run("meshrun", *SEARCH, "--resume", "--set=seed=1", status=2)
    assert "seed: was absent, is 1" in refused.stderr

    result = shell.json(*again)
    assert (result["run_dir"], read(folder / "01-trial/run.json")) == (str(folder), first)
    assert outcomes(result) == outcomes(swept)
    nested = f"tags.mlflow.parentRunId = '{result['mlflow_run_id']}'"
    parent = shell.mlflow().get_run(result["mlflow_run_id"]).info
    assert parent.status == "FINISHED"
    assert len(shell.mlflow().search_runs([parent.experiment_id], nested)) == 9
    assert "no unfinished sweep" in shell.run("meshrun", *SEARCH, "--resume", status=2).stderr


@pytest.mark.full
def test_as_a_flow_it_tries_each_choice_once_whatever_worker_that_needs(shell):
    vary = "vary={engine: [jax, torch], batch_size: [24, 5000]}"
    result = shell.json("run", "sweep", "-p", "experiment=tiny", "-p", vary, *SETTINGS)
    found = {tuple(each["settings"].values()): each["status"] for each in result["trials"]}
    assert len(result["trials"]) == 4 and result["exhausted"]
    assert found == {
        **{(engine, 24): "ok" for engine in ("jax", "torch")},
        **{(engine, 5000): "skipped" for engine in ("jax", "torch")},
    }
    assert "prefect_flow_run" in shell.mlflow().get_run(result["mlflow_run_id"]).data.tags


@pytest.mark.full
@pytest.mark.parametrize("where", ["engine=tensorflow", "engine=torch_xla", "processes=2"])
def test_elsewhere_its_trials_have_the_same_scores(shell, swept, where):
    more = [f"--set={where}", "--trials=4", *["--set=devices=2"] * where.startswith("processes")]
    for ours, theirs in zip(shell.json(*SEARCH, *more)["trials"], swept["trials"], strict=False):
        assert (ours["settings"], ours["status"]) == (theirs["settings"], theirs["status"])
        assert ours["score"] == (theirs["score"] and pytest.approx(theirs["score"], rel=1e-2))


@pytest.mark.full
def test_where_every_trial_diverges_it_says_so(shell):
    vary = "--vary=optimizer.learning_rate=1e30,1e31"
    done = shell.run("meshrun", "sweep", "tiny", vary, *SETTINGS, "--json", status=1)
    result = json.loads(done.stdout)
    assert (result["best"], result["lines"]) == (None, None)
    assert "No trial finished" in Path(result["report"]).read_text()


@pytest.mark.full
def test_it_stops_when_the_models_code_changes_and_goes_on_when_that_is_back(new_workspace):
    shell = new_workspace()
    (file := shell.root / "own.py").write_text(IN_KERAS)
    request = {
        "vary": {"label_smoothing": [0, 0.1]},
        "overrides": {"model": "own:build", "devices": 1},
        "workspace": meshrun.Workspace(shell.root),
    }
    with (
        pytest.raises(meshrun.InputError, match=r"own\.py has changed"),
        meshrun.start_sweep("tiny", **request) as search,
    ):
        first = search.run()
        file.write_text(IN_KERAS.replace("width=4", "width=5"))
        search.run()
    file.write_text(IN_KERAS)
    result = meshrun.sweep("tiny", **request)
    assert (result["trials"][0], len(result["trials"])) == (first, 2)
    assert result["monitor"] == "validation_accuracy"
