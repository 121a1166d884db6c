"""PyTorch models of text, trained by real workers and exported, against transformers itself."""

import json
import random
import runpy
from pathlib import Path

import numpy as np
import pytest

import meshrun
from meshrun import PreparedData, randomness
from meshrun.config.workspace import Workspace
from meshrun.formats.run_folder import RunFolder
from meshrun.objectives.language import Targets
from meshrun.planning.text import tokens_of_run
from meshrun.training.batches import KEYS, Epoch
from tests import published
from tests.workspaces import events, read

pytestmark = pytest.mark.heavy
PARAMS = """\
repro: [tuned]
datasets:
  notes: {source: text, path: notes.jsonl, text_column: text, label_column: label}
experiments:
  tuned:
    dataset: notes
    model: {name: gpt, layers: 1, heads: 2, width: 16}
    context: 32
    devices: 2
    batch_size: 8
    steps: 10
    optimizer: {name: sgd, learning_rate: 0.01, momentum: 0.9}
"""
OWN = """\
import torch
from torch import nn


class Bag(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embedding, self.head = nn.Embedding(300, 8), nn.Linear(8, classes)

    def forward(self, ids, attention_mask):
        mask = attention_mask[..., None]
        return self.head((self.embedding(ids) * mask).sum(1) / mask.sum(1))


def build(input_shape, num_classes):
    return Bag(num_classes)
"""
WORDS, CLASSES = [f"w{number}" for number in range(44)], ["billing", "cards", "other"]
TEXTS = ["w1 w2 w3 w4 w5 w6", "w7 w8"]
TWO_AXES = {
    "devices": 4,
    "mesh": {"data": -1, "model": 2},
    "sharding": [{"match": "(word_embeddings|query|value).weight", "spec": ["model", None]}],
}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def shell(new_workspace):
    pytest.importorskip("transformers")
    shell, draw = new_workspace(PARAMS), random.Random(0)
    texts = (" ".join(draw.choices(WORDS, k=draw.choice([2, 5, 9, 25, 40]))) for _ in range(260))
    lines = (json.dumps({"text": text, "label": draw.choice(CLASSES)}) for text in texts)
    (shell.root / "notes.jsonl").write_text("\n".join(lines))
    (shell.root / "my_models.py").write_text(OWN)
    return shell


def publish(shell, family, objective):
    """With a tokenizer of words. As the published decoders', theirs has no token for padding."""
    import tokenizers
    import transformers

    published.text_model(folder := shell.root / f"{family}-{objective}", family, objective)
    tokens = ["[PAD]", "<pad>", "<end>", "[MASK]", "[UNK]", "[CLS]", *WORDS]
    words = tokenizers.models.WordLevel({token: at for at, token in enumerate(tokens)}, "[UNK]")
    library, specials = tokenizers.Tokenizer(words), {"eos_token": "<end>", "unk_token": "[UNK]"}
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if "bert" in family:
        specials |= {"pad_token": tokens[family == "roberta"], "mask_token": "[MASK]"}
        library.post_processor = tokenizers.processors.BertProcessing(("<end>", 2), ("[CLS]", 5))
    transformers.PreTrainedTokenizerFast(tokenizer_object=library, **specials).save_pretrained(
        folder
    )
    return folder


def train(shell, **settings):
    return meshrun.train("tuned", settings, workspace=Workspace(shell.root))


def losses(result):
    return [step["loss"] for step in events(result["run_dir"], "step")]


def batches(shell, result, size=8):
    """The run's own, with the arguments that transformers takes."""
    import torch

    run, workspace = RunFolder(Path(result["run_dir"])), Workspace(shell.root)
    data = PreparedData.open(shell.root / shell.json("prepare", "notes")["path"])
    task = run.read_record().text
    fields = {"tokens": tokens_of_run(run, data, workspace).rows("train", task.context)}
    fields |= {} if task.is_language_model else {"targets": data.labels("train")}
    epoch = Epoch(fields, size, seed=0, number=1)
    for step in epoch.steps[: len(losses(result))]:
        batch = epoch.batch(step)
        batch = Targets(task)(batch["tokens"], batch[KEYS]) if task.is_language_model else batch
        ids, targets = (torch.tensor(batch[name]).long() for name in ("tokens", "targets"))
        labels = targets.masked_fill(targets < 0, -100)
        given = {"attention_mask": (ids >= 0).long(), "labels": labels}
        given |= {"shift_labels": labels} if task.objective == "causal_lm" else {}
        yield {"input_ids": ids.masked_fill(ids < 0, task.pad_id), **given}


def plain_loop(module, batches, loss_of=lambda module, batch: module(**batch).loss, rate=0.01):
    import torch

    optimizer, found = torch.optim.SGD(module.train().parameters(), lr=rate, momentum=0.9), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of(module, batch)).backward()
        optimizer.step()
        found.append(loss.item())
    module.eval()
    return found


def load(folder, objective, **arguments):
    import torch
    import transformers

    torch.manual_seed(0)  # for a new head
    auto = getattr(transformers, f"AutoModelFor{published.HEADS[objective]}")
    return auto.from_pretrained(folder, **arguments)


def exported(result):
    return Path(meshrun.export(result["run_dir"], f"{result['run_dir']}-exported")["path"])


def assert_loads_as(folder, objective, *modules):
    """On padded texts, the folder's model and tokenizer give what each module gives on each."""
    import transformers

    model, report = load(folder, objective, output_loading_info=True)
    assert not any(report.values())
    if objective == "classification":
        assert model.config.id2label == dict(enumerate(CLASSES))
    is_imposed = model.config.model_type == "qwen2"  # of which the export warns
    auto = transformers.PreTrainedTokenizerFast if is_imposed else transformers.AutoTokenizer
    tokenizer = auto.from_pretrained(folder)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    encoder = runpy.run_path(folder / "encoding.py")["Encoder"].load(folder)
    rows = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -1)
    assert rows.tolist() == encoder.rows(TEXTS, rows.shape[1]).tolist()
    for row, logits in zip(rows, model(**inputs).logits.detach(), strict=True):
        for module in modules:
            alone = module(input_ids=row[row >= 0][None]).logits[0].detach().numpy()
            assert logits[: len(alone)].numpy() == pytest.approx(alone, abs=2e-3)


@pytest.mark.parametrize(
    ("family", "objective", "settings"),
    [
        ("gpt2", "causal_lm", {"engine": "jax"}),
        full("llama", "causal_lm", {"engine": "torch", "sharding": "fsdp", "packing": False}),
        full("qwen2", "classification", {"engine": "torch_xla", "sharding": "fsdp"}),
        full("qwen3", "causal_lm", {"engine": "tensorflow", "accumulate": 2, "packing": False}),
        full("bert", "masked_lm", {"engine": "jax", "packing": False, **TWO_AXES}),
        full("roberta", "classification", {"engine": "torch", "accumulate": 2}),
        full("distilbert", "masked_lm", {"engine": "torch_xla", "sharding": "fsdp"}),
    ],
)
def test_ten_steps_follow_transformers_own_losses(shell, family, objective, settings):
    folder = publish(shell, family, objective)
    model = {"name": "transformers", "id": folder.name}
    result = train(shell, model=model, objective=objective, **settings)
    module = load(folder, objective)
    if module.config.pad_token_id is None:
        module.config.pad_token_id = module.config.eos_token_id
    expected = plain_loop(module, batches(shell, result))
    assert len(expected) == 10
    assert losses(result) == pytest.approx(expected, rel=1e-4)
    assert_loads_as(exported(result), objective, module)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "saved_for", "objective", "layers", "head"),
    [
        ("gpt2", "causal_lm", "causal_lm", ["c_attn", "c_proj"], None),
        ("bert", "masked_lm", "classification", ["query"], ["classifier"]),
    ],
)
def test_lora_follows_peft_which_loads_its_adapter(
    shell, family, saved_for, objective, layers, head
):
    import peft
    import torch

    folder = publish(shell, family, saved_for)
    lora = {"rank": 2, "alpha": 4, "match": "|".join(layers)}
    model = {"name": "transformers", "id": folder.name, "lora": lora}
    result = train(shell, model=model, objective=objective, engine="torch", devices=1)
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=layers, modules_to_save=head)
    config.fan_in_fan_out = family == "gpt2"
    module = peft.get_peft_model(load(folder, objective), config)
    for name, a in module.base_model.model.named_parameters():
        if "lora_A" in name:
            key = randomness.key(
                0, "initial", name.replace("lora_A.default.weight", "weight.lora_A")
            )
            uniform = torch.tensor(randomness.uniform(key, np.arange(a.numel()))).view(a.shape)
            a.data.copy_((2 * uniform - 1) * a.shape[1] ** -0.5)
    assert losses(result) == pytest.approx(plain_loop(module, batches(shell, result)), rel=1e-4)

    out = exported(result)
    assert read(out / "adapter/adapter_config.json").get("fan_in_fan_out", False) == (not head)
    torch.manual_seed(5)
    base = type(module.base_model.model).from_pretrained(folder)
    assert_loads_as(out, objective, module, peft.PeftModel.from_pretrained(base, out / "adapter"))


@pytest.mark.full
def test_ones_own_module_follows_a_plain_loop_and_loads_its_export(shell):
    import torch
    from safetensors.torch import load_file

    def loss_of(module, batch):
        logits = module(batch["input_ids"], batch["attention_mask"])
        return torch.nn.functional.cross_entropy(logits, batch["labels"])

    result = train(shell, model={"name": "my_models:build"}, engine="tensorflow")
    torch.manual_seed(0)
    module = runpy.run_path(shell.root / "my_models.py")["build"]((32,), 3)
    expected = plain_loop(module, batches(shell, result), loss_of)
    assert losses(result) == pytest.approx(expected, rel=1e-5)
    out = exported(result)
    torch.testing.assert_close(load_file(out / "model.safetensors"), dict(module.state_dict()))
    manifest = read(out / "meshrun.json")
    assert manifest["input"] == {"dtype": "int64", "padding": 256, "attention_mask": True}
    assert (manifest["builder"]["input_shape"], manifest["classes"]) == ([32], CLASSES)


@pytest.mark.full
def test_a_keras_model_is_exported_with_its_tokenizer(shell):
    import keras

    out = exported(train(shell, tokenizer="characters", devices=1))
    files = [
        "encoding.py",
        "meshrun.json",
        "model.keras",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert sorted(path.name for path in out.iterdir()) == files
    manifest = read(out / "meshrun.json")
    encoder = runpy.run_path(out / "encoding.py")["Encoder"].load(out)
    rows = encoder.rows(TEXTS, manifest["text"]["context"])
    outputs = keras.ops.convert_to_numpy(keras.saving.load_model(out / "model.keras")(rows))
    assert (manifest["output"], outputs.shape) == ("probabilities", (2, 3))
    assert outputs.sum(1) == pytest.approx(1)


@pytest.mark.full
def test_pretrained_distilgpt2_follows_transformers(shell):
    name, config = "distilbert/distilgpt2", {f"{x}_pdrop": 0.0 for x in ("attn", "embd", "resid")}
    model = {"name": "transformers", "id": name, "config": config}
    small = {"steps": 3, "batch_size": 2, "devices": 1, "optimizer.learning_rate": 1e-4}
    result = train(shell, model=model, objective="causal_lm", engine="torch", **small)
    module = load(name, "causal_lm", **config)
    expected = plain_loop(module, batches(shell, result, 2), rate=1e-4)
    assert losses(result) == pytest.approx(expected, rel=1e-4)
    assert_loads_as(exported(result), "causal_lm", module)
