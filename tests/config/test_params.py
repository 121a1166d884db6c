import pytest

import meshrun
from tests.limits import run_capped
from tests.workspaces import PARAMS, REPOSITORY


def mistake(*arguments):
    with pytest.raises(meshrun.InputError) as caught:
        meshrun.load(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("override", "fragments"),
    [
        ("epoch=2", ["experiments.mnist.epoch:", "Did you mean 'epochs'"]),
        ("optimizer.learning_rat=1", ["optimizer.learning_rat:", "Did you mean 'learning_rate'"]),
        ("optimizer.name=adamm", ["unknown optimizer", "Did you mean 'adam'"]),
        ("optimizer={name: sgd, beta_1: 0.5}", ["optimizer.beta_1", "momentum"]),
        ("optimizer={learning_rate: 1}", ["optimizer", "the key 'name'"]),
        ("schedule.name=cosin", ["Did you mean 'cosine'"]),
        ("model.name=shared_cnn", ["model.name", "Did you mean 'sharded_cnn'"]),
        ("model.widht=3", ["model.widht", "Did you mean 'width'"]),
        ("model.width=wide", ["model.width", "'wide'"]),
        ("model.width=0", ["model.width", "from 1 to"]),
        ("model={name: sharded_cnn, dropout: 1}", ["model.dropout", "from 0 to 0.99"]),
        ("model={name: resnet18, freeze: true}", ["model.freeze", "weights: imagenet"]),
        ("model={name: resnet18, freeze: 1}", ["model.freeze", "true or false"]),
        ("augment.flips=both", ["augment.flips", "Did you mean 'flip'"]),
        ("augment.rotation=200", ["augment.rotation", "180"]),
        ("augment.hue=0.6", ["augment.hue", "0.5"]),
        ("model.freeze='('", ["model.freeze", "regular expression"]),
        ("model.lora={rank: 0, match: conv}", ["model.lora.rank", "from 1 to"]),
        ("model.lora={rank: 2, mach: conv}", ["model.lora.mach", "Did you mean 'match'"]),
        ("class_weight=balance", ["class_weight", "'balanced'"]),
        ("seed=!!bool x", ["the value of seed", "not valid YAML"]),
        ("dataset=digit", ["experiments.mnist.dataset", "Did you mean 'digits'"]),
        ("engine=jacks", ["Did you mean 'jax'"]),
        ("batch_size=0", ["batch_size", "greater than or equal to 1"]),
        ("batch_size=true", ["batch_size", "should be a number"]),
        ("batch_size=1.5", ["batch_size", "integer"]),
        ("optimizer.learning_rate=.nan", ["learning_rate", "finite"]),
        ("devices=0", ["devices", "auto or a whole number"]),
        ("mesh={data: -1, model: -1}", ["mesh", "at most one -1"]),
        ("mesh={x: 2}", ["batch_axes", "unknown mesh axis 'data'"]),
        ("sharding=[{match: '(', spec: []}]", ["sharding.0.match", "regular expression"]),
        ("sharding=[{mach: a, spec: []}]", ["sharding.0.mach", "Did you mean 'match'"]),
        ("sharding=[{match: a, spec: [1]}]", ["sharding.0.spec", "an axis"]),
        ("sharding=zero", ["sharding", "fsdp"]),
        ("processes=0", ["processes", "greater than or equal to 1"]),
        ("launcher=ssh", ["launcher", "'slurm'"]),
        ("slurm.partiton=a", ["slurm.partiton", "Did you mean 'partition'"]),
        ('slurm.options={comment: "a\\nrm x"}', ["slurm.options.comment"]),
        ("slurm.options={--gres: a}", ["slurm.options", "without their dashes"]),
        ("stall_seconds=1", ["stall_seconds", "3"]),
        ("epochs.x=1", ["epochs is not a map"]),
        ("epochs", ["should be KEY=VALUE"]),
        ("mesh={data", ["the value of mesh", "broken YAML"]),
    ],
)
def test_a_mistake_names_the_key_and_the_remedy(bare, override, fragments):
    message = mistake("mnist", [override])
    assert all(fragment in message for fragment in fragments), message


@pytest.mark.parametrize(
    ("old", "new", "fragments"),
    [
        ("    epochs: 2\n", "    epochs: 2\n    epochs: 3\n", ["line 11", "'epochs' is repeated"]),
        ("    epochs: 2", "\tepochs: 2", ["params.yaml, line 10", "tabs"]),
        ("hidden: 32}", "hidden: 32", ["params.yaml, line 9", "starts on line 8"]),
        ("epochs: 2", "epochs:\u00a02", ["Line 10 has U+00A0"]),
        ("experiments:", "experiment:", ["Did you mean 'experiments'"]),
        ("mnist-5k}", "mnist5k}", ["datasets.digits.source", "Did you mean 'mnist-5k'"]),
        ("mnist-5k}", "mnist-5k, validaton: 0.2}", ["Did you mean 'validation'"]),
        ("mnist-5k}", "mnist-5k, validation: 1e-9}", ["validation split empty"]),
        ("  tiny:", "  ../up; rm:", ["rename '../up; rm'"]),
        ("    epochs: 2", "    batch_size_per_device: 2", ["not both"]),
        ("    dataset: digits\n", "", ["experiments.mnist.dataset", "required"]),
        ("epochs: 2", "epochs: !!python/name:os.system", ["line 10"]),
        (PARAMS, "", ["params.yaml", "should be a map"]),
    ],
)
def test_a_mistake_in_the_file_is_located(bare, old, new, fragments):
    bare.params.write_text(PARAMS.replace(old, new))
    message = mistake("mnist")
    assert all(fragment in message for fragment in fragments), message


def test_an_unknown_experiment_gets_the_nearest(bare):
    assert "Did you mean 'mnist'" in mistake("minst")


def test_a_mistake_in_one_experiment_does_not_stop_another(bare):
    bare.params.write_text(PARAMS.replace("batch_size: 24", "batch_sise: 24"))
    assert meshrun.load("mnist").config.batch_size == 64


def test_a_bom_crlf_and_exponents_are_ordinary_yaml(bare):
    clean = meshrun.load("mnist").config
    saved = PARAMS.replace("learning_rate: 0.01", "learning_rate: 1e-2").replace("\n", "\r\n")
    bare.params.write_bytes(saved.encode("utf-8-sig"))
    assert meshrun.load("mnist").config == clean
    assert clean.optimizer.learning_rate == 0.01


def test_another_encoding_is_named(bare):
    bare.params.write_bytes(PARAMS.encode("utf-16"))
    assert "Save the file as UTF-8" in mistake("mnist")


def test_a_dotted_key_sets_one_value_and_a_map_replaces_the_map(bare):
    dotted = meshrun.load("mnist", ["optimizer.learning_rate=1e-3"]).config.optimizer
    whole = meshrun.load("mnist", {"optimizer": {"name": "adamw"}}).config.optimizer
    assert (dotted.learning_rate, dotted.beta_1, whole.beta_1) == (0.001, 0.8, 0.9)


def test_a_dotted_key_adds_to_a_section_that_the_file_leaves_to_its_default(bare):
    bare.params.write_text(PARAMS.replace("    optimizer: {name: sgd", "    # {name: sgd"))
    config = meshrun.load("tiny", ["mesh.model=2", "optimizer.learning_rate=0.5"]).config
    assert config.mesh == {"data": -1, "model": 2}
    assert (config.optimizer.name, config.optimizer.learning_rate) == ("adam", 0.5)


def test_an_override_displaces_the_keys_that_it_makes_meaningless(bare):
    config = meshrun.load("mnist", ["optimizer.name=sgd", "batch_size_per_device=8"]).config
    assert (config.optimizer.name, config.optimizer.learning_rate) == ("sgd", 0.01)
    assert (config.batch_size, config.batch_size_per_device) == (None, 8)


def test_the_workspace_is_found_from_a_folder_inside_it(bare, monkeypatch):
    (bare.root / "notes").mkdir()
    monkeypatch.chdir("notes")
    assert meshrun.Workspace.find() == bare


def test_every_shipped_experiment_loads():
    from meshrun.config.params import Params

    shipped = meshrun.Workspace(REPOSITORY)
    names = Params.read(shipped).experiments
    assert {meshrun.load(name, workspace=shipped).name for name in names} >= {
        "mnist",
        "mnist-sharded",
    }


def test_the_reference_has_every_key():
    from meshrun.config.experiment import Augment, Experiment
    from meshrun.config.optimizer import KINDS
    from meshrun.config.retraining import Retrain
    from meshrun.data.sources import SOURCES
    from meshrun.models import MODELS

    reference = (REPOSITORY / "docs/reference/params.md").read_text()
    kinds = SOURCES | KINDS["optimizer"] | KINDS["schedule"]
    keys = {
        key
        for section in [Experiment, Augment, Retrain, *kinds.values()]
        for key in section.model_fields
    }
    assert {word for word in {*keys, *kinds, *MODELS} if f"`{word}`" not in reference} == set()


@pytest.mark.parametrize("url", ["https://me:hunter22@hub/w", "https://hub/w?v=1&sig=hunter22"])
def test_a_credential_that_a_run_would_record_is_refused_and_not_repeated(bare, url):
    message = mistake("mnist", {"model": {"name": "own:build", "mirrors": [url]}})
    assert "model has a URL with a credential" in message
    assert "hunter22" not in message
    (bare.root / "own.py").touch()
    meshrun.load("mnist", {"model": {"name": "own:build", "mirrors": ["https://hub:80/w?v=1"]}})


def test_slurms_names_and_sizes_may_be_numbers(bare):
    slurm = meshrun.load(
        "mnist", ["slurm={account: 123, mem: 4000, options: {hold: true}}"]
    ).config.slurm
    assert (slurm.account, slurm.mem, slurm.options["hold"] is True) == ("123", "4000", True)


LOAD_EACH = """
import pathlib, sys, meshrun
for text in sys.argv[1:]:
    pathlib.Path("params.yaml").write_text(text)
    try:
        meshrun.load("e")
    except meshrun.InputError as error:
        print(error)
"""


def test_aliases_that_multiply_get_a_quick_short_refusal(tmp_path):
    def nested(form, levels):
        rows = [f"  a{n + 1}: &a{n + 1} {form % ', '.join([f'*a{n}'] * 9)}" for n in range(levels)]
        return "\n".join(
            ["variants:", "  a0: &a0 {k: v}", *rows, f"experiments: {{e: *a{levels}}}"]
        )

    texts = nested("[%s]", 9), nested("{<<: [%s]}", 9), "experiments: &e {e: *e}", nested("[%s]", 5)
    done = run_capped(LOAD_EACH, *texts, cwd=tmp_path)
    *refused, allowed = done.stdout.splitlines()
    assert ["aliases repeat more than the limit" in line for line in refused] == [True] * 3
    assert "should be a map" in allowed
    assert len(done.stdout) < 1000


def test_an_experiment_may_be_merged_from_another(bare):
    bare.params.write_text(
        PARAMS.replace("tiny:", "tiny: &tiny") + "  more: {<<: *tiny, seed: 3}\n"
    )
    config = meshrun.load("more").config
    assert (config.batch_size, config.seed) == (24, 3)


def test_steps_and_epochs_replace_each_other_in_overrides_but_not_in_one_place(bare):
    def length(*layers):
        job = meshrun.load("mnist")
        for overrides in layers:
            job = job.varied(overrides)
        return job.config.epochs, job.config.steps

    assert length({"steps": 7}) == (None, 7)
    assert length({"steps": 7}, {"epochs": 3}) == (3, None)
    assert length({"steps": None}) == (2, None)
    assert "give epochs or steps, not both" in mistake("mnist", {"steps": 7, "epochs": 3})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"average": 1}, "average: should be less than 1"),
        ({"optimizer.clip_norm": 0}, "clip_norm: should be greater than 0"),
        ({"optimizer.decay": "kernels"}, "'all' or 'matrices'"),
        ({"optimizer.learning_rate_factors": [{"match": "(", "factor": 1}]}, "factors.0.match"),
        ({"optimizer.learning_rate_factors": [{"match": "a", "facto": 1}]}, "mean 'factor'"),
        ({"schedule.floor": 2}, "floor: should be less than or equal to 1"),
        ({"init_from": 1234}, "Quote an id that looks like a number"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(bare, overrides, expected):
    assert expected in mistake("mnist", overrides)


def test_a_record_has_the_newer_keys_only_where_they_are_used(bare):
    keys = meshrun.load("mnist").config.model_dump()
    assert not {"steps", "average", "init_from", "validate_every"} & keys.keys()
    assert not {"decay", "clip_norm", "floor"} & {*keys["optimizer"], *keys["schedule"]}
