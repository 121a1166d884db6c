"""The format on disk, and the loop's use of it."""

import json
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshrun
from meshrun.formats import checkpoints
from meshrun.formats.checkpoints import Checkpoint, Piece, Position
from meshrun.formats.run_folder import RunFolder
from meshrun.models.keras import building
from meshrun.models.keras.initial import initial_value
from meshrun.runs.recovery import newest_good
from tests.training.in_process import train_here
from tests.workspaces import PARAMS, events


def write(folder, step, hosts):
    """`hosts` holds each one's pieces."""
    draft = folder / ".draft"
    for host, pieces in enumerate(hosts):
        checkpoints.begin_shards(draft, host, pieces)()
    checkpoints.commit(draft, len(hosts), Position(step=step))
    return checkpoints.path_of(folder, step)


def cuts(data, length):
    inner = data.draw(st.sets(st.integers(0, length), max_size=3))
    return [slice(*pair) for pair in pairwise(sorted({0, length, *inner}))]


@given(st.data(), st.lists(st.integers(1, 6), max_size=3), st.sampled_from(["<f4", ">f4", "int32"]))
def test_any_part_is_read_back_however_it_was_cut(tmp_path_factory, data, shape, dtype):
    whole = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    parts = product(*(cuts(data, length) for length in shape))
    pieces = [Piece("w", whole.shape, part, np.asarray(whole[part])) for part in parts]
    saved = Checkpoint(write(tmp_path_factory.mktemp("cut"), 1, [pieces[::2], pieces[1::2]]))
    saved.verify()
    for part in product(*(cuts(data, length) for length in shape)):
        np.testing.assert_array_equal(saved["w"][part], whole[part])


@pytest.fixture
def folder(tmp_path):
    made = RunFolder(tmp_path)
    for step in (5, 10, 15, 20):
        write(made.checkpoints, step, [[Piece("w", (4,), (slice(0, 4),), np.full(4, step))]])
    return made


def test_the_last_three_are_kept(folder):
    assert sorted(path.name[-2:] for path in folder.checkpoints.iterdir()) == ["10", "15", "20"]


def flip(file):
    contents = bytearray(file.read_bytes())
    contents[contents.find(b"2") if file.suffix == ".json" else 0] ^= 1
    file.write_bytes(contents)


@pytest.mark.parametrize("name", ["checkpoint.json", "shards-0.json", "shards-0.bin"])
@pytest.mark.parametrize("harm", [flip, lambda f: f.unlink(), lambda f: f.write_bytes(b"")])
def test_any_damage_falls_back_to_the_one_before(folder, name, harm, caplog):
    harm(folder.checkpoints / "step-00000020" / name)
    assert np.asarray(newest_good(folder)["w"]).tolist() == [15] * 4
    assert f"step-00000020 is damaged: {name}" in caplog.text
    assert (folder.checkpoints / "step-00000020.damaged").is_dir()


def test_one_of_a_later_release_is_refused_and_left_alone(folder, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "FORMAT", 2)
        path = write(folder.checkpoints, 25, [[]])
    with pytest.raises(meshrun.InputError, match="meshrun"):
        newest_good(folder)
    assert json.loads((path / "checkpoint.json").read_text())["version"] == 2


@pytest.mark.parametrize(
    "more",
    [
        ["optimizer=adam", "augment.flip=both"],
        pytest.param(["keep=best", "early_stopping=1", "epochs=30"], marks=pytest.mark.full),
    ],
    ids=["adam", "stopping early"],
)
def test_the_loop_goes_on_from_each_checkpoint_as_if_unbroken(
    tmp_path, mesh_of_eight, monkeypatch, more
):
    """An epoch has 7 steps, so checkpoints fall within epochs and at their ends."""
    monkeypatch.setattr(checkpoints, "KEPT", 999)
    (tmp_path / "params.yaml").write_text(PARAMS)
    overrides = ["devices=2", "epochs=3", "checkpoint_every=1", *more]
    job = meshrun.load("tiny", overrides, meshrun.Workspace(tmp_path))
    data = meshrun.prepare(job.dataset)

    def story(run):
        kept = {"step": ["step", "loss"], "epoch": ["epoch", "train_loss", "validation_loss"]}
        kept["trained"] = ["steps", "kept_epoch", "validation_accuracy", "weights_sha256"]
        return {k: [[e[name] for name in kept[k]] for e in events(run, k)] for k in kept}

    expected = story(run := train_here(job, data, tmp_path / "run"))
    last = expected["trained"][0][0]
    assert last < 30 * 7
    for step in (last, last - 3, 7):
        for later in checkpoints.newest_first(run / "checkpoints")[: last - step]:
            checkpoints.discard(later)
        saved = newest_good(RunFolder(run))
        assert saved.position.step == step
        (log := RunFolder(run).events).rewind(log.end_of_step(step))
        assert story(train_here(job, data, run, checkpoint=saved)) == expected


def test_a_host_draws_its_part_of_the_initial_weights_without_the_rest(mesh_of_eight):
    for variable in building.build({"name": "sharded_cnn"}, (12, 12, 1), 3).weights:
        part = tuple(slice(length // 3, length) for length in variable.shape)
        whole = initial_value(variable, 5)
        np.testing.assert_array_equal(initial_value(variable, 5, part), whole[part])
