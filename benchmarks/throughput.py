"""meshrun on each engine against the scripts that it replaces, on a CPU. Linux only.

All contenders are started and compiled first. Then they take turns, so that each round sees one
state of the machine. meshrun is the whole command, with tracking and checkpoints.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks import figures, harness, live_run, scripts
from benchmarks.workloads import WORKLOADS
from meshrun.engines import ENGINES

# The least that the best engine must have of the best PyTorch loop, and JAX's of Keras's.
TARGETS = {"sharded_cnn": (1.25, 2.0), "mnist": (0.9, 2.0), "resnet50": (0.9, None)}
_JAX_ON_RESNET = 0.7  # of the best PyTorch loop
_AVX2 = {
    **dict.fromkeys(["ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"], "AVX2"),
    "ATEN_CPU_CAPABILITY": "avx2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_prefer_vector_width=256",
}
Contender = scripts.Script | live_run.LiveRun


@contextmanager
def workspace_for(name: str) -> Iterator[Path]:
    """Its experiment `bench` is the workload, on made-up images, in an epoch that never ends."""
    workload = WORKLOADS[name]
    side, _, channels = workload.image_shape
    data = {"source": "synthetic", "image_size": side, "channels": channels}
    data |= {"classes": workload.classes, "examples": 4000, "test_examples": workload.classes}
    experiment = {
        "dataset": "bench",
        "model": workload.model_keys,
        "accelerator": "cpu",
        "batch_size": workload.batch_size,
        "repeat": 500,
        "optimizer": workload.optimizer,
        "schedule": workload.schedule,
        "label_smoothing": workload.label_smoothing,
    }
    with harness.empty_workspace() as root:
        params = {"datasets": {"bench": data}, "experiments": {"bench": experiment}}
        (root / "params.yaml").write_text(json.dumps(params))
        yield root


def _held(contender: Contender) -> int:
    command, total = psutil.Process(contender.pid), 0
    for process in (command, *command.children(recursive=True)):
        with suppress(psutil.Error):
            # Inductor's compilers are no part of training.
            if process == command or isinstance(contender, live_run.LiveRun):
                total += (usage := process.memory_info()).rss - usage.shared
    return total


def _turn(contender: Contender, name: str, seconds: float, memory: dict[str, int]) -> float:
    with harness.sampling(lambda: _held(contender)) as peak:
        rate = contender.turn(seconds)
    memory[name] = max(memory.get(name, 0), *peak)
    return rate


def measure(name: str, rounds: int, seconds: float, only: Sequence[str]) -> bool:
    """Returns whether a target was missed."""
    memory: dict[str, int] = {}
    contenders: dict[str, Contender] = {}
    with workspace_for(name) as root, ExitStack() as stack:
        data = harness.json_of([*harness.MESHRUN, "prepare", "bench", "--json"], root)["path"]
        starts: dict[str, Callable[[], AbstractContextManager[Contender]]] = {
            f"meshrun, {engine}": partial(live_run.started, root, "bench", [f"engine={engine}"])
            for engine in ENGINES
        }
        starts |= {
            label: partial(scripts.started, baseline, name, "float32", scripts.ON_CPU)
            for label, baseline in scripts.BASELINES.items()
        }
        for label in (each for each in starts if not only or each in only):
            contenders[label] = stack.enter_context(starts[label]())
            if isinstance(script := contenders[label], scripts.Script):
                script.ask(data=data)
            contenders[label].turn(0.1)
        # Memory has a turn of its own, since looking at it takes time from the steps.
        for label, contender in contenders.items():
            _turn(contender, label, seconds / 2, memory)
        turns = {label: partial(each.turn, seconds) for label, each in contenders.items()}
        speeds = scripts.alternate(turns, rounds)
    peak, flops = scripts.matmul_peak(2048, "float32", scripts.ON_CPU), scripts.flops_of(name)
    workload, (of_torch, of_keras) = WORKLOADS[name], TARGETS[name]
    print(
        f"\n{name}: {workload.model} on {workload.image_shape}, batch {workload.batch_size}, "
        f"{flops / 1e6:,.1f} MFLOP an image; the matmul peak is {peak / 1e9:,.0f} GFLOP/s"
    )
    figures.print_speeds(speeds, flops, peak, memory)
    best = figures.fastest(speeds, "meshrun"), figures.fastest(speeds, "PyTorch")
    missed = [
        figures.judge(speeds, *best, of_torch),
        figures.judge(speeds, "meshrun, jax", "Keras fit, JAX", of_keras),
        figures.judge(speeds, "meshrun, jax", "JAX loop", None),
        figures.judge(
            speeds, "meshrun, jax", best[1], _JAX_ON_RESNET if name == "resnet50" else None
        ),
        figures.judge(speeds, "meshrun, tensorflow", "Keras fit, TensorFlow", 1),
    ]
    return any(missed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2, help="of a turn")
    parser.add_argument("--only", nargs="+", default=[], help="contenders, as the table names them")
    parser.add_argument("--avx2", action="store_true", help="cap all libraries at AVX2")
    given = parser.parse_args()
    os.environ.update(_AVX2 if given.avx2 else {})
    print(f"{os.cpu_count()} cores; {given.rounds} rounds of {given.seconds:g} s each.", flush=True)
    missed = [measure(name, given.rounds, given.seconds, given.only) for name in given.models]
    sys.exit(any(missed))


if __name__ == "__main__":
    main()
