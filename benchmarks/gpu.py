"""ResNet-50 and GPT-2 in bfloat16 against PyTorch's loops, and MNIST to 99%, on one GPU.

It needs Keras, SciPy and at least one engine, and takes the frameworks that it finds. A GPU has
room for one process, so the contenders run one after another, each for all of its rounds.
"""

import argparse
import gzip
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import figures, scripts
from benchmarks.baselines.gpt2 import Settings
from benchmarks.workloads import WORKLOADS
from meshrun.engines.variables import variables
from meshrun.files import write_json
from meshrun.formats.prepared import MANIFEST, seal

_IMAGES_A_SECOND, _MNIST_SECONDS, _GOAL = 2800, 0.5, 0.99
_TOKENS_A_SECOND, _LEAST = 470_000, 0.95
Pair = tuple[NDArray[Any], NDArray[Any]]


def _prepared(folder: Path, classes: int, splits: Mapping[str, Pair]) -> str:
    folder.mkdir()
    for name, (images, labels) in splits.items():
        np.save(folder / f"{name}-images.npy", images)
        np.save(folder / f"{name}-labels.npy", labels.astype("int32"))
    contents = {"classes": list(map(str, range(classes))), "image_shape": list(images.shape[1:])}
    write_json(folder / MANIFEST, seal({"version": 1, **contents}))
    return str(folder)


def _mnist(source: Path, folder: Path) -> str:
    def read(stem: str) -> Pair:
        images, labels = (
            gzip.decompress((source / f"{stem}-{kind}-ubyte.gz").read_bytes())
            for kind in ("images-idx3", "labels-idx1")
        )
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1)
        return pixels, np.frombuffer(labels, np.uint8, offset=8)

    images, labels = read("train")
    cut = len(labels) // 20
    splits = {"train": (images[cut:], labels[cut:]), "validation": (images[:cut], labels[:cut])}
    return _prepared(folder, 10, splits | {"test": read("t10k")})


def _ours(
    given: argparse.Namespace, engine: str, workload: str, precision: str, **keys: Any
) -> Any:
    env = variables(engine, given.accelerator, os.cpu_count() or 1)
    with scripts.started(
        scripts.Baseline(engine, "worker_run"), workload, precision, env
    ) as script:
        return script.ask(run={"name": engine, "accelerator": given.accelerator, **keys})


def throughput(given: argparse.Namespace, scratch: Path) -> bool:
    """Returns whether a target was missed."""
    workload, random = WORKLOADS[given.model], np.random.default_rng(0)
    env = scripts.ON_CPU if given.accelerator == "cpu" else {}
    count, memory = 4 * workload.batch_size, {}
    images = random.integers(256, size=(count, *workload.image_shape), dtype="uint8")
    labels = random.integers(workload.classes, size=count)
    few = images[:2], labels[:2]
    splits = {"train": (images, labels), "validation": few, "test": few}
    data = _prepared(scratch / "made-up", workload.classes, splits)
    speeds: dict[str, list[float]] = {}

    def note(name: str, rates: list[float]) -> None:
        speeds[name] = rates[-given.rounds :]  # the round before them warms up
        print(f"{name}: {figures.spread(speeds[name])} images/s", file=sys.stderr, flush=True)

    steps = (1 + given.rounds) * given.steps
    keys = {"data": data, "repeat": steps, "stop_at_step": steps, "log_every": given.steps}
    for engine in given.engines:
        trained = _ours(given, engine, given.model, given.precision, **keys)
        note(f"meshrun, {engine}", trained["laps"])
        if held := trained["peak_device_memory_bytes"]:
            memory[f"meshrun, {engine}"] = held
    for mode in given.modes if scripts.installed("torch") else ():
        name = f"PyTorch, {mode}"
        with scripts.started(scripts.BASELINES[name], given.model, given.precision, env) as script:
            note(name, [script.ask(steps=given.steps) for _ in range(1 + given.rounds)])
    peak = scripts.matmul_peak(1024 if env else 8192, given.precision, env)
    print(
        f"{workload.model} on {workload.image_shape}, batch {workload.batch_size}, "
        f"{given.precision}; the matmul peak is {peak / 1e12:,.2f} TFLOP/s"
    )
    figures.print_speeds(speeds, trained["flops_per_image"], peak, memory)
    best = figures.fastest(speeds, "meshrun")
    print(
        f"  Only on an H100, compare resnet50-224 with its target of {_IMAGES_A_SECOND:,} images/s."
    )
    return figures.judge(speeds, best, figures.fastest(speeds, "PyTorch"), _LEAST)


def gpt2(given: argparse.Namespace) -> bool:
    """On a CPU it is far smaller, and shows only that the benchmark runs."""
    settings = Settings(given.accelerator, given.precision, given.steps, given.rounds)
    env = scripts.ON_CPU if given.accelerator == "cpu" else {}
    if env:
        settings = settings._replace(layers=2, heads=2, width=64, context=64, vocabulary=1024)
    serving = partial(scripts.serving, "benchmarks.baselines.gpt2", [json.dumps(settings)])
    speeds: dict[str, list[float]] = {}
    for engine in given.engines:
        with serving(engine, variables(engine, given.accelerator, os.cpu_count() or 1)) as script:
            speeds[f"meshrun, {engine}"] = script.ask(ours=engine)
    modes = dict.fromkeys(mode.replace("channels_last", "eager") for mode in given.modes)
    for mode in modes if scripts.installed("torch") else ():
        with serving("torch", env) as script:
            speeds[f"PyTorch, {mode}"] = script.ask(theirs=mode)
    peak = scripts.matmul_peak(1024 if env else 8192, given.precision, env)
    print(f"GPT-2: {settings}; the matmul peak is {peak / 1e12:,.2f} TFLOP/s")
    figures.print_speeds(speeds, settings.flops_a_token, peak, {}, "tokens")
    print(f"  Only on an H100, compare that with llm.c's {_TOKENS_A_SECOND:,} tokens/s.")
    ours, theirs = figures.fastest(speeds, "meshrun"), figures.fastest(speeds, "PyTorch")
    return figures.judge(speeds, ours, theirs, _LEAST)


def mnist(given: argparse.Namespace, scratch: Path) -> None:
    data = _mnist(given.mnist, scratch / "mnist")
    print(f"One epoch of mnist; on an H100, the target is {_GOAL:.0%} in {_MNIST_SECONDS} s")
    for engine in given.engines:
        runs = [
            _ours(given, engine, "mnist", "float32", data=data, seed=n) for n in range(given.rounds)
        ]
        seconds, accuracies = ([r[key] for r in runs] for key in ("train_seconds", "test_accuracy"))
        print(
            f"  meshrun, {engine:<15}{figures.spread(seconds, '.2f')} s of training, to "
            f"{figures.spread(accuracies, '.2%')}",
            flush=True,
        )


def main() -> None:
    engines, mirror = scripts.installed("jax", "torch", "tensorflow"), os.getenv("MESHRUN_MIRROR")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument(
        "--modes", nargs="*", default=["channels_last", "compile"], help="PyTorch's"
    )
    parser.add_argument("--model", choices=WORKLOADS, default="resnet50-224")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=30, help="of a round")
    parser.add_argument(
        "--mnist",
        type=Path,
        default=mirror and Path(mirror, "mnist"),
        help="its four .gz files' folder",
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="meshrun-bench-") as scratch:
        missed = throughput(given, Path(scratch)) | gpt2(given)
        if given.mnist and given.mnist.is_dir():
            mnist(given, Path(scratch))
        else:
            print("MNIST was left out. Name the folder of its four .gz files with --mnist.")
    sys.exit(missed and given.accelerator != "cpu")  # the target is for a card


if __name__ == "__main__":
    main()
