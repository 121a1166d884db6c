"""`generate`, `predict`, `evaluate` and MLflow's server, on trained models of text."""

import csv
import json
import os
import pty
import random
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import decoders

import meshrun
from meshrun import InputError
from meshrun.services.servers import answers, free_port
from tests import published
from tests.tiny_tokenizers import like_gpt2
from tests.workspaces import Shell, all_gone, descendants, wait_for

pytestmark, full = pytest.mark.heavy, pytest.mark.full
PARAMS = """\
datasets:
  notes: {source: text, path: notes.csv, text_column: note, label_column: kind, test: 0.2}
  song: {source: text, path: song.txt}
  ids: {source: tokens, path: ids.npy}
  shapes: {source: synthetic, image_size: 12, classes: 3, examples: 200, test_examples: 50}
experiments:
  notes:
    dataset: notes
    model: {name: gpt, layers: 1, heads: 2, width: 32}
    context: 16
    devices: 1
    batch_size: 8
    steps: 3
    optimizer: {name: adam, learning_rate: 0.01}
"""
VERSE = "né€ \x1b[1m the cat\n"
WORDS = {"pets": ["cat", "dog"], "food": ["rice", "crème"], "tools": ["saw", "awl"]}
WITHOUT_MESHRUN = """\
import json, sys
sys.modules["meshrun"] = None
import mlflow, pandas

def answer(uri, inputs, params):
    inputs = pandas.DataFrame(inputs) if isinstance(inputs, dict) else inputs
    try:
        return models[uri].predict(inputs, params)
    except mlflow.MlflowException as error:
        return error.message

requests = json.loads(sys.argv[1])
models = {uri: mlflow.pyfunc.load_model(uri) for uri in {each[0] for each in requests}}
print(json.dumps([answer(*each) for each in requests]))
"""


@pytest.fixture(scope="module")
def shell(new_workspace):
    shell, draw = new_workspace(PARAMS), random.Random(0)
    kinds = draw.choices(list(WORDS), k=120)
    rows = [(" ".join(draw.choices(WORDS[x], k=draw.randint(2, 6))), x) for x in kinds]
    with (shell.root / "notes.csv").open("w", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("note", "kind"), *rows])
    (shell.root / "song.txt").write_text(VERSE * 200, "utf-8")
    np.save(shell.root / "ids.npy", np.arange(2000) % 7)
    return shell


@pytest.fixture(autouse=True)
def _in_the_workspace(shell, monkeypatch):
    monkeypatch.chdir(shell.root)


def train(shell, **settings):
    return shell.json(
        "train", "notes", *(f"--set={k}={json.dumps(v)}" for k, v in settings.items())
    )


@pytest.fixture(scope="module")
def classifier(shell):
    return train(shell)


@pytest.fixture(scope="module")
def singer(shell):
    return train(shell, dataset="song", objective="causal_lm", steps=150)


def uri(result):
    return f"runs:/{result['mlflow_run_id']}/model"


def served(shell, *requests):
    given = json.dumps([[uri(result), *rest] for result, *rest in requests])
    store = f"sqlite:///{shell.root}/mlflow.db"
    done = shell.run(sys.executable, "-c", WITHOUT_MESHRUN, given, MLFLOW_TRACKING_URI=store)
    return json.loads(done.stdout)


def test_texts_get_the_same_answers_from_meshrun_and_from_the_logged_model(
    shell, classifier, singer
):
    Path("new.txt").write_bytes(b"cat dog\r\n\r\nnote\r\n")
    texts = ["cat dog", "note", "", "- rice " * 9, "saw"]
    arguments = "new.txt", "--text", *texts[2:4], "--json", "--text", texts[4]
    done = shell.run("meshrun", "predict", uri(classifier), *arguments)
    rows = json.loads(done.stdout)
    assert [row["text"] for row in rows] == texts
    assert "cut short for the model's context of 16: 1 of 5" in done.stderr

    options, pieces = {"tokens": 60, "temperature": 2, "seed": 3}, []
    drawn = meshrun.generate(singer["run_dir"], "the", on_text=pieces.append, **options)
    assert "".join(pieces) == drawn["text"]
    labels, framed, sampled, greedy, refused = served(
        shell,
        (classifier, texts, None),
        (classifier, {"any": texts}, {"probabilities": True}),
        (singer, ["the"], options),
        (singer, [VERSE], {"tokens": 2 * len(VERSE.encode()), "temperature": 0}),
        (singer, ["the"], {"temperature": -1}),
    )
    assert labels == [row["label"] for row in rows]
    for ours, theirs in zip(rows, framed, strict=True):
        assert theirs["probabilities"] == pytest.approx(ours["probabilities"], abs=1e-5)
    assert (sampled, greedy) == ([drawn["text"]], [VERSE * 2])
    assert sampled[0] not in VERSE * 9
    assert "temperature should be" in refused


def test_on_a_runs_own_data_evaluate_gives_its_test_scores(shell, classifier, singer):
    shell.edit("test: 0.2", "test: 0.3")
    try:
        scores = meshrun.evaluate(classifier["run_dir"], "notes")
    finally:
        shell.edit("test: 0.3", "test: 0.2")
    for name in ("accuracy", "macro_f1"):
        assert scores[name] == pytest.approx(classifier[f"test_{name}"])
    assert len(scores["mistakes"]) == round(scores["examples"] * (1 - scores["accuracy"]))
    for mistake in scores["mistakes"]:
        assert mistake["text"].split()[0] in WORDS[mistake["actual"]]
    scores = meshrun.evaluate(singer["run_dir"], "song.txt")
    for name in ("loss", "perplexity", "bits_per_byte", "accuracy"):
        assert scores[name] == pytest.approx(singer[f"test_{name}"], rel=1e-5)


def test_what_does_not_fit_a_model_is_refused(classifier, singer):
    labeller, writer = classifier["run_dir"], singer["run_dir"]
    Path("leaf.jpg").write_bytes(b"\xff\xd8\xff")
    Path("other.csv").write_text("note,kind\nrose,plants\n")
    for call, message in [
        (lambda: meshrun.generate(labeller, "a"), "this model is a classifier"),
        (lambda: meshrun.generate(writer, "a", temperature=float("nan")), "temperature should"),
        (lambda: meshrun.generate(writer, "a", tokens=0), "tokens should be from 1"),
        (lambda: meshrun.predict(writer, texts="a"), "causal_lm, which has no labels"),
        (lambda: meshrun.predict(labeller, "leaf.jpg"), "leaf.jpg is a photo"),
        (lambda: meshrun.predict(labeller, texts=[None]), "should be a string"),
        (lambda: meshrun.predict(labeller, "other.csv", text_column="x"), "no column 'x'"),
        (lambda: meshrun.evaluate(labeller, "other.csv"), "unknown class 'plants'"),
        (lambda: meshrun.evaluate(labeller, "song"), "it has no labels"),
        (lambda: meshrun.evaluate(writer, "shapes"), "shapes has photos"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_generation_compiles_nothing_after_its_first_token(singer, mesh_of_eight):
    import jax.monitoring

    from meshrun.engines.jax import JaxEngine
    from meshrun.formats.run_folder import RunFolder
    from meshrun.sharding.plan import Layout
    from meshrun.training.evaluation import placed_model
    from meshrun.training.generation import Generator

    run, layout = RunFolder(Path(singer["run_dir"])), Layout("cpu", {"data": 1}, ["data"], 1)
    engine, task = JaxEngine(layout), run.read_record().text
    model, state = placed_model(engine, run.model, text=task)
    events = []

    def listen(event, seconds, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        steps = Generator(engine, layout, model, state, task).continued([list(b"the")], 40, 0)
        text, first = next(steps), list(events)
        text += [token for (token,) in steps]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert first.count("/jax/core/compile/backend_compile_duration") >= 1
    assert events == first
    assert bytes(text) == (b" cat\n" + VERSE.encode() * 2)[:40]


def test_a_warning_names_what_the_tokenizer_lacks_of_a_prompt():
    from meshrun.data.text.tokenizer import Tokenizer
    from meshrun.workflows.generate import _lacking

    assert _lacking("a€bé€", Tokenizer.characters("ab")) == ["é", "€"]
    assert _lacking("a€bé€", Tokenizer.bytes()) == []


@full
def test_a_terminal_gets_no_control_character_from_the_model(singer):
    ours, theirs = pty.openpty()
    command = ["meshrun", "generate", singer["run_dir"], VERSE, "--temperature=0", "--tokens=19"]
    subprocess.run(command, stdout=theirs, check=True)
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        assert terminal.read(1000).decode().startswith("né€ \\x1b[1m the cat\r\n")


@full
@pytest.mark.parametrize("ending", ["Ctrl-C", "a closed pipe"])
def test_text_comes_as_it_is_drawn_and_the_worker_ends_with_the_command(shell, singer, ending):
    endless = "--temperature=0", "--tokens=1000000"
    with shell.start("meshrun", "generate", singer["run_dir"], VERSE, *endless) as process:
        assert process.stdout.readline() == VERSE
        workers = descendants(process)
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.wait() == (130 if ending == "Ctrl-C" else 1)
    assert workers and all_gone(workers)
    assert "Traceback" not in shell.background_log.read_text()


@full
@pytest.mark.parametrize("count", [7, 50])
def test_new_text_is_scored_as_plain_keras_scores_it(shell, singer, count):
    import keras

    Path("new.txt").write_text(text := ("the rat sat " * 5)[:count])
    ids = np.array(list(text.encode()))
    rows = np.array([ids[at : at + 17] for at in range(0, max(count - 16, 1), 16)])
    logits = keras.saving.load_model(Path(singer["run_dir"], "model.keras"))(rows[:, :-1])
    losses = -np.take_along_axis(log_softmax(logits, axis=-1), rows[:, 1:, None], -1)
    scores = shell.json("evaluate", uri(singer), "--dataset", "new.txt")
    assert (scores["split"], scores["tokens"]) == ("all", losses.size)
    assert scores["loss"] == pytest.approx(losses.mean(), rel=1e-4)


@full
def test_a_masked_model_is_scored_with_its_own_masks_and_fills_them_in(shell):
    settings = {"objective": "masked_lm", "packing": False, "mask_rate": 0.3, "context": 32}
    result = train(shell, tokenizer="characters", **settings)
    scores = meshrun.evaluate(uri(result), "notes")
    assert scores["loss"] == pytest.approx(result["test_loss"], rel=1e-5)
    whole = meshrun.evaluate(uri(result), "notes", split="all")
    assert whole["tokens"] > 3 * scores["tokens"]
    (filled,), refused = served(shell, (result, ["c<|mask|>t"], None), (result, ["cat"], None))
    assert (filled[0], len(filled), filled[2]) == ("c", 3, "t")
    assert "Write <|mask|>" in refused
    with pytest.raises(InputError, match="this model is a masked_lm"):
        meshrun.generate(uri(result), "a")


@full
def test_a_model_of_ids_is_scored_on_ids_and_served_with_them(shell, tmp_path):
    result = train(shell, dataset="ids", objective="causal_lm", steps=60)
    restored = shell.json("restore", result["run_dir"])["name"]
    for name in ("ids", restored):
        scores = meshrun.evaluate(uri(result), name)
        assert scores["loss"] == pytest.approx(result["test_loss"], rel=1e-4)
    assert scores["bits_per_byte"] is None
    np.save("new.npy", np.arange(49) % 7)
    assert meshrun.evaluate(uri(result), "new.npy")["tokens"] == 48
    np.save("new.npy", np.arange(49))
    with pytest.raises(InputError, match="id 48 is beyond the model's 7 tokens"):
        meshrun.evaluate(uri(result), "new.npy")
    with pytest.raises(InputError, match="without a tokenizer"):
        meshrun.generate(uri(result), "a")
    with server(shell, result, tmp_path) as ask:
        params = {"tokens": 3, "temperature": 0}
        assert ask([[0, 1], [2, 3, 4]], params).json() == {"predictions": [[2, 3, 4], [5, 6, 0]]}
        assert [ask(each).status_code for each in (["a"], [[7]], [[]])] == [400] * 3


@contextmanager
def server(shell, result, folder):
    port, away = free_port(), Shell(folder, MLFLOW_TRACKING_URI=f"sqlite:///{shell.root}/mlflow.db")
    serve = ["mlflow", "models", "serve", "-m", uri(result), "--env-manager=local", "--port", port]
    address = f"http://127.0.0.1:{port}"

    def ask(inputs, params=None):
        body = {"inputs": inputs, "params": params or {}}
        return httpx.post(f"{address}/invocations", json=body, timeout=120)

    with away.start(*serve) as process:
        wait_for(lambda: answers(f"{address}/ping") or process.poll() is not None)
        yield ask


@full
def test_greedy_text_is_that_of_transformers_on_any_engine_and_from_the_server(shell, tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    library = like_gpt2(folder := shell.root / "tiny")
    library.decoder = decoders.ByteLevel()
    library.save(str(folder / "tokenizer.json"))
    published.text_model(folder, "gpt2", "causal_lm", vocab_size=library.get_vocab_size())
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|stop|>"}))
    model = {"name": "transformers", "id": "tiny"}
    result = train(shell, objective="causal_lm", model=model, context=32, packing=False)
    meshrun.export(result["run_dir"], tmp_path / "out")
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = torch.tensor([tokenizer.encode("the cat")])
    new = module.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
    expected = tokenizer.decode(new, skip_special_tokens=True)
    assert expected
    options = {"tokens": 20, "temperature": 0}
    for engine in ("jax", "torch"):
        assert (
            meshrun.generate(uri(result), "the cat", engine=engine, **options)["text"] == expected
        )
    drawn = meshrun.generate(uri(result), "", tokens=40)["text"]
    with server(shell, result, tmp_path) as ask:
        assert ask(["the cat"], options).json() == {"predictions": [expected]}
        assert ask([""], {"tokens": 40}).json() == {"predictions": [drawn]}
        assert ask([None]).status_code == 400
