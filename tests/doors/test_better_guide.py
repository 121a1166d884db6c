"""The commands of the guide "From a first model to a better one", as it prints them."""

import re

import pytest

from tests.photos import album, needs_beans, write
from tests.workspaces import REPOSITORY, SHARED_DATA, read

pytestmark = pytest.mark.heavy
GUIDE = (REPOSITORY / "docs/start/better.md").read_text()
# The same commands on made-up photos, with a model that needs no download.
SMALL = {
    r"\{name: timm, id: \S+": '{name: "own:build",',
    r"--trials 10": "--trials 2",
    r"steps: 300": "steps: 100",
}
OWN = """\
import keras
from keras import layers

def build(shape, classes):
    pixels = keras.Input(shape)
    x = layers.Conv2D(4, 3, activation="relu")(layers.Rescaling(1 / 255)(pixels))
    return keras.Model(pixels, layers.Dense(classes, name="head")(layers.Flatten()(x)))
"""


def follow(shell, guide, dataset):
    """Returns each run's row, the oldest first, as they were before cleaning."""
    (experiment,) = re.findall(r"```yaml\n(.*?)```", guide, re.DOTALL)
    params = f"datasets:\n  photos: {dataset}\nexperiments:\n{experiment}"
    (shell.root / "params.yaml").write_text(params)
    *training, last = re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)
    for commands in training:
        print(shell.run("bash", "-ec", commands).stdout)
    rows = {row["run_dir"]: row for row in shell.json("runs")}
    *earlier, tuned = sorted(rows, key=lambda path: read(f"{path}/run.json")["created"])
    heads = [rows[path] for path in earlier if "kept_epoch" in rows[path]["metrics"]]
    best = min(heads, key=lambda row: row["metrics"]["validation_loss"])
    assert read(f"{tuned}/run.json")["origin"]["mlflow_run_id"] == best["mlflow_run_id"]

    print(shell.run("bash", "-ec", last).stdout)
    assert (shell.root / "leaves-model/meshrun.json").is_file()
    assert set(rows) - {row["run_dir"] for row in shell.json("runs")} == {earlier[0]}
    return [rows[path]["metrics"] for path in (earlier[0], best["run_dir"], tuned)]


def test_its_commands_run(new_workspace):
    shell, guide = new_workspace(), GUIDE
    for pattern, small in SMALL.items():
        guide, count = re.subn(pattern, small, guide)
        assert count, pattern
    (shell.root / "own.py").write_text(OWN)
    write(shell.root / "photos/train", album(range(40), ["healthy", "rust"]))
    write(shell.root / "photos/test", album(range(40, 45), ["healthy", "rust"]))
    follow(shell, guide, "{source: folder, path: photos, image_size: 12}")


@pytest.mark.full
@needs_beans
def test_on_bean_leaves_each_step_gives_a_better_model(new_workspace):
    shell = new_workspace()
    (shell.root / "photos").symlink_to(SHARED_DATA / "beans")
    first, head, tuned = follow(shell, GUIDE, "{source: folder, path: photos}")
    print(first, head, tuned)
    assert first["validation_loss"] > head["validation_loss"] > tuned["validation_loss"]
    assert tuned["test_accuracy"] > 0.9
