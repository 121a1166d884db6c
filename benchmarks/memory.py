"""What sharding and `remat` save, and how near `meshrun plan` comes. On a CPU, under Linux.

Each figure is the peak of anonymous memory in the fullest process, which may be the command.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import meshrun
from benchmarks import figures, harness, live_run, scripts
from meshrun.engines import ENGINES
from meshrun.files import remove
from meshrun.progress import size

_TEXT = {"dataset": "words", "objective": "causal_lm", "context": 64, "batch_size": 4}
_GPT2 = {"name": "transformers", "id": "openai-community/gpt2"}
_LONG = _TEXT | {"tokenizer": "characters", "context": 256, "batch_size": 16}
_SMALL = {"layers": 8, "heads": 4, "width": 256, "dropout": 0.1}
EXPERIMENTS: dict[str, dict[str, Any]] = {
    "gpt": _TEXT
    | {
        "tokenizer": "characters",
        "model": {"name": "gpt", "layers": 12, "heads": 16, "width": 1024},
    },
    "gpt2": _TEXT | {"model": _GPT2, "engine": "torch"},
    "keras": _LONG | {"model": {"name": "gpt", **_SMALL}},
    "pytorch": _LONG
    | {"model": _GPT2 | {"weights": "none", "config": {"n_layer": 8, "n_head": 4, "n_embd": 256}}},
    "resnet50": {"dataset": "noise", "model": "resnet50", "batch_size": 32},
    "vit": {
        "dataset": "noise",
        "model": {"name": "timm", "id": "vit_small_patch16_224", "weights": "none"},
        "batch_size": 32,
    },
}
_FOR_ALL = {"devices": 1, "steps": 3, "optimizer": {"name": "adamw", "clip_norm": 1}}
_NOISE = {"image_size": 128, "channels": 3, "classes": 10, "examples": 200, "test_examples": 16}
FSDP = ("processes=4", "devices=4", "sharding=fsdp")
_LIMIT, _TOLERANCE = 2_400_000_000, 0.25


def _write(root: Path) -> None:
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(1, 8))) for _ in range(500)]
    (root / "words.txt").write_text(" ".join(chance.choices(words, k=8000)))
    datasets = {
        "words": {"source": "text", "path": "words.txt", "validation": 0.01, "test": 0.01},
        "noise": {"source": "synthetic", **_NOISE},
    }
    experiments = {name: _FOR_ALL | keys for name, keys in EXPERIMENTS.items()}
    (root / "params.yaml").write_text(
        json.dumps({"datasets": datasets, "experiments": experiments})
    )


class Fullest:
    """Of this process's descendants that run. Those that are paused are another contender's."""

    def __init__(self) -> None:
        self._processes: list[psutil.Process] = []
        self._samples = 0

    def __call__(self) -> int:
        if self._samples % 10 == 0:
            self._processes = psutil.Process().children(recursive=True)
        self._samples, most = self._samples + 1, 0
        for process in self._processes:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_STOPPED:
                    most = max(most, (held := process.memory_info()).rss - held.shared)
        return most


class Benchmark:
    def __init__(self, root: Path, given: argparse.Namespace) -> None:
        self._root, self._given, self.missed = root, given, False

    def _judge(self, label: str, ratio: float, most: float) -> None:
        print(
            f"{label}: {ratio:.2f}; the target is {most}{': MISSED' * (ratio > most)}", flush=True
        )
        self.missed |= ratio > most

    def _against_plan(self, name: str, changes: Sequence[str], held: int) -> int:
        job = meshrun.load(name, list(changes), meshrun.Workspace(self._root))
        plan = meshrun.plan(job, meshrun.detect_hardware())
        ratio = plan.peak_bytes_per_device * (plan.devices // plan.processes) / held
        self.missed |= (is_off := abs(ratio - 1) > _TOLERANCE)
        print(
            f"  {' '.join([name, *changes])}: {size(held)}. Planned: {plan.memory_summary()}, or "
            f"{ratio:.2f} of that{': MISSED' * is_off}",
            flush=True,
        )
        return held

    def _whole_run(self, name: str, *changes: str) -> int:
        """From building the model to logging it."""
        with harness.sampling(Fullest()) as samples:
            remove(Path(harness.train(self._root, name, *changes)["run_dir"]))
        return self._against_plan(name, changes, max(samples))

    def sharding(self) -> None:
        for name in ("gpt", "gpt2"):
            alone = self._whole_run(name)
            self._judge(f"{name}: the fullest of 4 ÷ 1", self._whole_run(name, *FSDP) / alone, 0.5)

    def limit(self) -> None:
        """`device_memory` lets it try what meshrun would refuse."""
        limited = partial(resource.setrlimit, resource.RLIMIT_DATA, (_LIMIT, _LIMIT))
        for changes, expected in [(["device_memory=1TB"], False), (FSDP, True)]:
            command = [*harness.MESHRUN, "train", "gpt", "--set=restarts=0"]
            command += [f"--set={each}" for each in changes]
            done = subprocess.run(
                command, cwd=self._root, capture_output=True, text=True, preexec_fn=limited
            )
            said = done.stderr.rpartition("Error: ")[2][:150] if done.returncode else "it trains"
            print(f"gpt {' '.join(changes)}, in {size(_LIMIT)} a process: {said}", flush=True)
            self.missed |= (done.returncode == 0) != expected

    def remat(self) -> None:
        for engine in self._given.engines:
            for name in ("keras", "pytorch"):
                self._remat(name, f"engine={engine}")

    def _remat(self, name: str, engine: str) -> None:
        """Activations are what a batch of 16 holds more than one of 1, scaled to all 16."""
        held, turns = {}, {}
        with ExitStack() as stack:
            for change in ("batch_size=1", "remat=false", "remat=true"):
                held[change], run = self._live(stack, name, [engine, change])
                turns[change] = partial(run.turn, 2)
            del turns["batch_size=1"]
            speeds = scripts.alternate(turns, self._given.rounds)
        activations = (held["remat=false"] - held["batch_size=1"]) * 16 / 15
        left = 1 - (held["remat=false"] - held["remat=true"]) / activations
        self._judge(f"{name}, {engine}: activations with remat ÷ without", left, 0.5)
        self.missed |= figures.judge(speeds, "remat=true", "remat=false", round(1 / 1.4, 3))

    def _live(
        self, stack: ExitStack, name: str, changes: list[str]
    ) -> tuple[int, live_run.LiveRun]:
        endless = ["steps=100000", "validate_every=100000"]
        run = stack.enter_context(live_run.started(self._root, name, [*changes, *endless]))
        with harness.sampling(Fullest()) as samples:
            run.turn(0.1)
        return self._against_plan(name, changes, max(samples)), run

    def images(self) -> None:
        for engine in self._given.engines:
            for name in ("resnet50", "vit"):
                self._whole_run(name, f"engine={engine}")

    def lora(self) -> None:
        for engine in self._given.engines:
            self._whole_run("gpt", f"engine={engine}", "model.lora={rank: 8, match: '_(in|out)/'}")


def main() -> None:
    parts = ["sharding", "limit", "remat", "images", "lora"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(meshrun.detect_hardware(), flush=True)
    with harness.empty_workspace() as root:
        _write(root)
        benchmark = Benchmark(root, given)
        for part in given.parts:
            getattr(benchmark, part)()
    sys.exit(benchmark.missed)


if __name__ == "__main__":
    main()
