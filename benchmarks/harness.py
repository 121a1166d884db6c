"""A throw-away workspace with MNIST prepared, and the commands that are measured in it."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import meshrun
from meshrun.pipeline.scaffold import init

MESHRUN = [sys.executable, "-m", "meshrun"]


@contextmanager
def workspace(dataset: str = "mnist") -> Iterator[tuple[Path, meshrun.PreparedData]]:
    print(meshrun.detect_hardware(), flush=True)
    with tempfile.TemporaryDirectory(prefix="meshrun-bench-") as scratch:
        made = init(Path(scratch))
        try:
            data = meshrun.prepare(meshrun.load_dataset(dataset, made))
        except meshrun.MeshrunError as error:
            sys.exit(f"Error: {error}")
        yield made.root, data


def json_of(command: Sequence[str | Path], root: Path, env: dict[str, str] | None = None) -> Any:
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def train(root: Path, experiment: str, *overrides: str) -> Any:
    settings = [f"--set={override}" for override in overrides]
    return json_of([*MESHRUN, "train", experiment, "--json", *settings], root)


def spread(values: Sequence[float], style: str = ",.0f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
