"""Reports, studies, the flow and DVC's stages, on text."""

import csv
import json
import math
import random
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import meshrun
from meshrun.planning.plans import with_profile
from meshrun.studies.sweeping.scoring import check_tokenizers
from tests import tiny_tokenizers
from tests.browser import needs_chromium, new_page
from tests.workspaces import REPOSITORY, read

pytestmark = pytest.mark.heavy

MARKUP, FORMULA, ESCAPE = "<img src=x onerror=alert(1)> $\\frac{a$", "=1+1", "\x1b[2J"
WORDS = ["the", "a", "cat", "dog", "sat", "on", "that", "mat", "café", "<b>"]
PARAMS = """\
repro: [shakespeare, tickets]
datasets:
  play: {source: text, path: play.txt}
  notes: {source: text, path: notes.jsonl, text_column: text}
  tickets: {source: text, path: tickets.jsonl, text_column: text, label_column: kind}
  ids: {source: tokens, path: {train: ids.npy, validation: ids.npy, test: ids.npy}}
  shapes: {source: synthetic, image_size: 12, classes: 3, examples: 200, test_examples: 50}
experiments:
  shakespeare:
    dataset: play
    objective: causal_lm
    model: {name: gpt, layers: 1, heads: 2, width: 16}
    tokenizer: characters
    context: 16
    devices: 1
    batch_size: 16
    steps: 60
    validate_every: 20
    optimizer: {name: adam, learning_rate: 0.02}
  tickets:
    dataset: tickets
    model: {name: gpt, layers: 1, heads: 2, width: 16}
    context: 16
    devices: 1
    batch_size: 16
    epochs: 2
    optimizer: {name: adam, learning_rate: 0.02}
  masked:
    dataset: notes
    objective: masked_lm
    model: {name: gpt, layers: 1, heads: 2, width: 16, dropout: 0.1}
    tokenizer: characters
    context: 32
    packing: false
    batch_size: 32
    steps: 50
    optimizer: {name: adamw, clip_norm: 1.0}
  shapes: {dataset: shapes, model: sharded_cnn, batch_size: 24, devices: 1}
variants:
  tensor-parallel:
    mesh: {data: -1, model: 2}
    batch_axes: [data]
    sharding:
      - {match: "_in/kernel", spec: [null, model]}
      - {match: "_out/kernel", spec: [model, null]}
"""


def with_texts(shell):
    draw = random.Random(0)

    def sentence():
        return " ".join(draw.choices(WORDS, k=draw.choice([2, 3, 4, 6, 14])))

    def write(name, rows):
        (shell.root / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    play = "".join(f"{sentence()}.\n" for _ in range(600))
    (shell.root / "play.txt").write_text(play, encoding="utf-8")
    write("notes.jsonl", ({"text": f"{sentence()} {at}"} for at in range(500)))
    # The labels are drawn by chance, so there are mistakes.
    texts = (f"{sentence()} {MARKUP}{ESCAPE}\n{at} {'long ' * 200 * (at % 2)}" for at in range(300))
    write("tickets.jsonl", ({"text": x, "kind": draw.choice([MARKUP, FORMULA])} for x in texts))
    np.save(shell.root / "ids.npy", np.arange(2000) % 7)
    return shell


@pytest.fixture(scope="module")
def made(new_workspace):
    shell = with_texts(new_workspace(PARAMS))
    workspace = meshrun.Workspace(shell.root)
    vary = {"tokenizer": ["characters", "bytes"]}
    compared = meshrun.compare("shakespeare", vary, workspace=workspace)
    return SimpleNamespace(
        shell=shell,
        workspace=workspace,
        compared=compared,
        models=[variant["result"] for variant in compared["variants"]],
        classifier=meshrun.train("tickets", workspace=workspace),
    )


def artifacts(shell, result):
    return {each.path for each in shell.mlflow().list_artifacts(result["mlflow_run_id"])}


def test_a_language_model_reports_what_it_writes_and_the_rows_that_it_fits_worst(made):
    result, play = made.models[0], (made.shell.root / "play.txt").read_text(encoding="utf-8")
    folder, names = Path(result["run_dir"]), ("samples", "generated", "highest_losses")
    files = {f"{name}.{kind}" for name in names for kind in ("json", "txt")}
    assert files | {"digest.json"} <= artifacts(made.shell, result)
    for each in read(folder / "generated.json")["generated"]:
        assert each["prompt"] in play
        assert each["continuation"] or each["ended"]
    rows, scored = read(folder / "highest_losses.json")["rows"], np.load(folder / "predictions.npz")
    assert rows[0]["loss"] == pytest.approx((scored["loss"] / scored["targets"]).max())
    assert rows[0]["loss"] > rows[-1]["loss"] > result["test_loss"]
    assert all(row["text"] in play[-len(play) // 5 :] for row in rows)


def test_a_classifier_of_texts_reports_its_mistakes_with_their_texts(made):
    folder = Path(made.classifier["run_dir"])
    files = {"samples.txt", "mistakes.txt", "confusion_matrix.png", "class_scores.png"}
    assert files | {"class_counts.png", "digest.json"} <= artifacts(made.shell, made.classifier)
    lines = (made.shell.root / "tickets.jsonl").read_text().splitlines()
    rows, mistakes = list(map(json.loads, lines)), read(folder / "mistakes.json")["mistakes"]
    assert max(len(each["text"]) for each in mistakes) == 400
    for each in mistakes:
        (row,) = (row for row in rows if row["text"].startswith(each["text"].removesuffix("…")))
        assert row["kind"] == each["actual"] != each["predicted"]
    text = (folder / "mistakes.txt").read_text(encoding="utf-8")
    assert MARKUP in text
    assert ESCAPE not in text


def test_tokenizers_are_compared_by_bits_a_byte(made):
    table = Path(made.compared["run_dir"], "compare.txt").read_text()
    assert re.search(r"val\. bits/byte .*perplexity .*tokens/s", table)
    assert "choose by the validation's bits a byte" in table
    assert not re.search("%|images", table)
    characters, by_bytes = made.models
    bits = "validation_bits_per_byte"
    assert by_bytes[bits] == pytest.approx(by_bytes["validation_loss"] / math.log(2))
    assert characters[bits] < characters["validation_loss"] / math.log(2)  # é has two bytes
    assert made.shell.mlflow_run(by_bytes["run_dir"]).data.metrics[bits] == by_bytes[bits]

    best = min(made.models, key=lambda result: result[bits])
    assert (
        meshrun.find_run("best:shakespeare", workspace=made.workspace)["metrics"][bits]
        == best[bits]
    )
    listed = made.shell.run("meshrun", "runs", f"--sort={bits}").stdout
    lines = listed[listed.index("shakespeare:") :].splitlines()
    assert "val. bits/byte" in lines[1]
    assert Path(best["run_dir"]).name in lines[2]
    assert "not comparable across tokenizer" in listed

    tags = made.shell.mlflow().get_experiment_by_name("shakespeare").tags
    (view,) = (json.loads(value) for key, value in tags.items() if "sharedViewState" in key)
    state = json.loads(view["state"])
    assert (state["orderByKey"], state["orderByAsc"]) == (f"metrics.`{bits}`", True)
    assert state["selectedColumns"][0] == "params.`tokenizer`"


@needs_chromium
def test_a_page_from_mlflow_has_both_kinds_of_run_and_texts_stay_text(made, tmp_path):
    ids = [made.classifier["mlflow_run_id"], made.compared["mlflow_run_id"]]
    file, table = tmp_path / "report.html", tmp_path / "runs.csv"
    meshrun.report(ids, file, csv=table, workspace=made.workspace)
    with new_page(1100, 900) as page:
        page.goto(file.as_uri())
        page.screenshot(path=tmp_path / "report.png", full_page=True)
        assert page.locator("#accuracy tbody tr").count() == 1
        for result in made.models:
            assert f"{result['test_bits_per_byte']:.3f}" in page.inner_text("#loss")
        assert "bits a byte" in page.inner_text("#time-to-loss h2")
        assert f"{MARKUP}\\x1b[2J" in page.inner_text("#mistakes")
        assert "<b>" in page.inner_text("#highest-losses")
        assert page.locator("img, .text b").count() == 0
        generated = read(Path(made.models[0]["run_dir"], "generated.json"))["generated"]
        assert page.locator("#generated .text mark").first.text_content() == generated[0]["prompt"]
        assert "images" not in page.inner_text("body")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 400
    classifier, model, _ = csv.DictReader(table.read_text("utf-8-sig").splitlines())
    assert {classifier["most_mistaken"], classifier["mistaken_for"]} == {MARKUP, f"'{FORMULA}"}
    assert float(model["test_perplexity"]) == made.models[0]["test_perplexity"]
    assert (model["test_accuracy"], classifier["test_perplexity"]) == ("", "")


def test_a_lost_digest_is_made_again_and_a_target_needs_a_classifier(made, tmp_path):
    for result in (made.classifier, made.models[0]):
        copy = shutil.copytree(result["run_dir"], tmp_path / result["experiment"])
        meshrun.report(copy, tmp_path / "first.html")
        (copy / "digest.json").unlink()
        meshrun.report(copy, tmp_path / "second.html")
        assert (tmp_path / "first.html").read_bytes() == (tmp_path / "second.html").read_bytes()
    with pytest.raises(meshrun.InputError, match="these are language models"):
        meshrun.report(copy, tmp_path / "third.html", target=0.5)


def test_clean_knows_every_file_of_a_run_on_text(made):
    from meshrun.runs.contents import own_files
    from meshrun.runs.summaries import summarise

    for folder in (Path(result["run_dir"]) for result in (made.classifier, *made.models)):
        own, files = own_files(summarise(folder)), filter(Path.is_file, folder.rglob("*"))
        assert [path for path in files if not any(map(path.is_relative_to, own))] == []


@pytest.mark.full
def test_ids_and_masks_are_reported_beside_images_and_are_not_ranked_together(made, tmp_path):
    shell, own = made.shell, ["--set=dataset=ids", "--set=tokenizer=null"]
    ids = shell.json("train", "masked", *own, "--set=packing=true", "--set=objective=causal_lm")
    rows = read(Path(ids["run_dir"], "generated.json"))["generated"]
    assert all(re.fullmatch(r"\d( \d)+", x["prompt"] + x["continuation"]) for x in rows)
    compared = shell.json("compare", "masked", "--vary=mask_rate=0.1,0.5", "--set=devices=1")
    assert "not all scores are comparable" in compared["notes"][0]
    done = shell.run("meshrun", "report", "best:masked", "--out", tmp_path / "best.html")
    assert f"is {compared['variants'][1]['result']['run_dir']}" in done.stderr
    assert "leaves out 1 with another objective" in done.stderr

    images = shell.json("train", "shapes")
    runs = [each["run_dir"] for each in (images, ids, compared, made.classifier)]
    shell.json("report", *runs, "--out", tmp_path / "mixed.html", "--csv", tmp_path / "mixed.csv")
    page = (tmp_path / "mixed.html").read_text(encoding="utf-8")
    assert all(text in page for text in (" images/s", " tokens/s", "not all comparable", ">ids<"))
    assert 'id="time-to-loss"' not in page


def test_a_sweep_refuses_to_rank_a_tokenizer_that_drops_text(new_workspace):
    shell = with_texts(new_workspace(PARAMS))
    tiny_tokenizers.like_bert(shell.root / "bert")
    vary, workspace = {"tokenizer": ["bytes", "bert"]}, meshrun.Workspace(shell.root)
    with pytest.raises(meshrun.InputError, match="bert does not give all of the text back"):
        meshrun.sweep("shakespeare", vary, workspace=workspace)
    assert not list(shell.root.glob("runs/*"))
    job, _ = with_profile(meshrun.load("shakespeare", {"tokenizer": "bert"}, workspace))
    check_tokenizers(job, {"tokenizer": ["bytes", "characters"], "seed": [0, 1]})  # none has it


@pytest.mark.full
def test_a_sweep_of_tokenizers_ranks_by_bits_a_byte(new_workspace):
    shell = with_texts(new_workspace(PARAMS))
    tiny_tokenizers.like_gpt2(shell.root / "pieces")
    result = shell.json("sweep", "shakespeare", "--vary=tokenizer=characters,pieces")
    assert result["monitor"] == (bits := "validation_bits_per_byte")
    best = result["best"]
    assert result["lines"] == [f"tokenizer: {best['settings']['tokenizer']}"]
    assert best["score"] == best["result"][bits] == min(x["score"] for x in result["trials"])
    assert all(x["curve"][-1][1] <= x["score"] * 1.0001 for x in result["trials"])
    for text in (result["table"], Path(result["report"]).read_text()):
        assert f"{best['result']['test_bits_per_byte']:.3f} bits a byte" in text

    (trial,) = (x for x in result["trials"] if x["settings"]["tokenizer"] == "pieces")
    restored = shell.run("meshrun", "restore", trial["run_dir"], "--json")
    assert "Warning" not in restored.stderr
    drawn = shell.run("meshrun", "plan", json.loads(restored.stdout)["name"], "--picture=plan.png")
    assert "tokens and targets" in drawn.stdout
    tiny_tokenizers.like_llama(shell.root / "pieces")
    assert "pieces has changed" in shell.run("meshrun", "restore", trial["run_dir"]).stderr


@pytest.mark.full
def test_tune_and_regress_measure_tokens(made):
    tuned = made.shell.json("tune", "shakespeare", "--engines=jax")
    figures = tuned["variants"][0]["result"]
    assert figures["tokens_per_second"] == pytest.approx(16 * figures["images_per_second"])
    regressed = meshrun.regress(
        "shakespeare", sys.executable, sys.executable, budget=1, workspace=made.workspace
    )
    assert regressed["losses"]["status"] == "ok"
    for table in (tuned["table"], regressed["table"]):
        assert "tokens/s" in table
        assert "images" not in table


@pytest.mark.full
def test_padded_masked_rows_agree_on_every_engine_and_plan(made):
    result = made.shell.json("verify", "masked", "--devices=2")
    assert result["verdict"] == "agree"
    cells = {cell["name"]: cell for cell in result["variants"]}
    engines = ("jax", "tensorflow", "torch", "torch_xla")
    wanted = [f"{engine}, 2 cpu, accumulate" for engine in engines]
    wanted += [f"{engine}, 2 cpu, tensor-parallel" for engine in ("jax", "torch_xla")]
    assert all(cells[name]["status"] == "ok" for name in [*wanted, "torch, 2 cpu, fsdp"])


@pytest.mark.full
def test_verify_catches_a_mean_of_the_microbatches_means(made, tmp_path):
    source = shutil.copytree(REPOSITORY / "src/meshrun", tmp_path / "meshrun")
    file, right = source / "training/program.py", "[loss * weight, weight, *others]"
    assert right in file.read_text()
    file.write_text(file.read_text().replace(right, "[loss, ops.ones_like(weight), *others]"))
    choice = ["--engines=jax", "--devices=1", "--plans=accumulate", "--json"]
    done = made.shell.run(
        "meshrun", "verify", "masked", *choice, status=1, PYTHONPATH=str(tmp_path)
    )
    assert json.loads(done.stdout)["variants"][1]["status"] == "disagrees"


@pytest.mark.full
def test_the_deployment_train_text_shows_what_the_model_wrote(new_workspace):
    shell = with_texts(new_workspace(PARAMS, prefect_database=True))
    with shell.start("meshrun", "up", "--prefect-port=0", "--mlflow-port=0", "--json") as process:
        served = shell.announced(process)
        assert "train-text/default" in served["deployments"]
        result = shell.json("run", "train-text")
        found = httpx.post(f"{served['prefect_url']}/api/artifacts/filter", json={}).json()
    assert result["experiment"] == "shakespeare"
    shown = {each["key"]: each["data"] for each in found}
    assert shown.keys() == {"mlflow-run", "generated", "highest-losses"}
    assert all(line.startswith("    ") for line in shown["generated"].splitlines() if line.strip())


@pytest.mark.full
def test_dvc_builds_text_and_sees_a_changed_text_or_tokenizer(new_workspace):
    shell = with_texts(new_workspace(PARAMS))

    def stages_run():
        found = re.findall(r"Running stage '(.*)'", shell.run("dvc", "repro").stdout)
        return [stage for stage in found if not stage.startswith("watch")]

    assert len(stages_run()) == 6
    assert stages_run() == []
    metrics = {
        x: read(shell.root / f"outputs/{x}/metrics.json") for x in ("shakespeare", "tickets")
    }
    assert metrics["shakespeare"].keys() >= {"test_perplexity", "validation_bits_per_byte"}
    assert metrics["tickets"].keys() >= {"test_macro_f1", "tokens_per_second"}
    shown = shell.run("dvc", "plots", "show")
    assert not re.search("WARNING|ERROR", shown.stdout + shown.stderr)
    assert "shakespeare/loss.json" in (shell.root / "dvc_plots/index.html").read_text()

    training = ["train@shakespeare", "evaluate@shakespeare"]
    shell.edit("repro: [shakespeare, tickets]", "repro: [shakespeare]")
    shell.edit("tokenizer: characters", "tokenizer: pieces")
    tiny_tokenizers.like_gpt2(shell.root / "pieces")
    shell.edit("dog", "fox", "play.txt")
    assert stages_run() == ["prepare@shakespeare", *training]
    assert stages_run() == []
    tiny_tokenizers.like_llama(shell.root / "pieces")
    assert stages_run() == training
