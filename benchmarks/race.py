"""Seconds from the command to 99% on MNIST's test split: the recipe of `mnist`, for one epoch.

The data is prepared beforehand. What a contender caches in the first round, it has in the others.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial

from benchmarks import figures, harness, scripts
from meshrun.engines import ENGINES

_GOAL, _MOST = 0.99, 1.15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[], help="contenders, as the table names them")
    given = parser.parse_args()
    with harness.workspace() as (root, data):
        seeds = itertools.count()

        def ours(engine: str) -> float:
            result = harness.train(
                root, "mnist", "accelerator=cpu", f"engine={engine}", f"seed={next(seeds)}"
            )
            return float(result["test_accuracy"])

        def theirs(baseline: scripts.Baseline) -> float:
            with scripts.started(baseline, "mnist", "float32", scripts.ON_CPU) as script:
                return float(script.ask(epoch=str(data.folder)))

        runs: dict[str, Callable[[], float]] = {
            **{f"meshrun, {engine}": partial(ours, engine) for engine in ENGINES},
            **{name: partial(theirs, baseline) for name, baseline in scripts.BASELINES.items()},
        }
        runs = {name: run for name, run in runs.items() if name in (given.only or runs)}
        accuracies: dict[str, list[float]] = {name: [] for name in runs}

        def timed(name: str) -> float:
            started = time.perf_counter()
            accuracies[name].append(runs[name]())
            return time.perf_counter() - started

        seconds = scripts.alternate({name: partial(timed, name) for name in runs}, given.rounds)
    for name, times in seconds.items():
        reached = sum(accuracy >= _GOAL for accuracy in accuracies[name])
        print(
            f"  {name:<24}{figures.spread(times, '.1f'):<22} s; {reached} of {len(times)} reached "
            f"{_GOAL:.0%}, with {figures.spread(accuracies[name], '.2%')}"
        )
    rates = {name: [1 / each for each in times] for name, times in seconds.items()}
    if (best := figures.fastest(rates, "meshrun")) and (
        script := figures.fastest(rates, "PyTorch")
    ):
        figures.judge(seconds, best, script, None)
        print(f"  The target is at most {_MOST}.")


if __name__ == "__main__":
    main()
