"""The built-in gpt on Tiny Shakespeare against a plain PyTorch script, on a CPU.

Its parts are the losses of two recipes, the speed, and the loss of `shakespeare-masked`. The
speed's method is that of benchmarks.throughput.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import entropy

from benchmarks import figures, harness, live_run, scripts
from meshrun.engines import ENGINES
from meshrun.formats.prepared import PreparedData

CONTEXT = 64
# Each recipe's changes to the experiment `shakespeare`, and the most that its loss may be.
RECIPES = {
    "nanogpt": (
        [
            *("model.positions=learned", "model.activation=gelu", "optimizer.learning_rate=1e-3"),
            "schedule={name: cosine, warmup: 0.05, floor: 0.1}",
        ],
        1.92,
    ),
    "ours": ([], 1.70),
}


def script(root: Path, recipe: str, mode: str) -> AbstractContextManager[scripts.Script]:
    arguments = [str(root / "plays.txt"), recipe, mode]
    return scripts.serving("benchmarks.baselines.torch_gpt", arguments, "torch", scripts.ON_CPU)


def losses(root: Path, data: PreparedData, given: argparse.Namespace) -> bool:
    missed = False
    for recipe, (changes, most) in RECIPES.items():
        ours = harness.train(root, "shakespeare", *changes)["test_loss"]
        with script(root, recipe, "eager") as plain:
            theirs = plain.ask(train=2000)
        print(
            f"The recipe {recipe}: a loss of {ours:.3f} on the last tenth, and the script's "
            f"{theirs:.3f}; the target is {most:.2f}{': MISSED' * (ours > most)}",
            flush=True,
        )
        missed |= ours > most
    return missed


def speed(root: Path, data: PreparedData, given: argparse.Namespace) -> bool:
    missed = []
    for recipe in given.recipes:
        turns: dict[str, Callable[[], float]] = {}
        with ExitStack() as stack:
            for engine in given.engines:
                changes = [*RECIPES[recipe][0], f"engine={engine}", "steps=100000"]
                changes += ["validate_every=100000"]
                run = stack.enter_context(live_run.started(root, "shakespeare", changes))
                run.turn(1)
                turns[f"meshrun, {engine}"] = partial(run.turn, given.seconds)
            for mode in ("eager", "compile"):
                plain = stack.enter_context(script(root, recipe, mode))
                plain.turn(1)
                turns[f"PyTorch, {mode}"] = partial(plain.turn, given.seconds)
            speeds = scripts.alternate(turns, given.rounds)
        print(f"The recipe {recipe}, in tokens/s: median (range)")
        for label, rates in speeds.items():
            print(f"  {label:<24}{figures.spread([CONTEXT * rate for rate in rates])}")
        ours, theirs = figures.fastest(speeds, "meshrun"), figures.fastest(speeds, "PyTorch")
        judged = [(ours, 1), ("meshrun, jax", 0.8)]
        missed += [figures.judge(speeds, label, theirs, least) for label, least in judged]
    return any(missed)


def masked(root: Path, data: PreparedData, given: argparse.Namespace) -> bool:
    loss = harness.train(root, "shakespeare-masked")["test_loss"]
    unigram = entropy(np.unique(list(data.texts("test")[0]), return_counts=True)[1])
    print(f"Masked: a loss of {loss:.3f}, against a unigram entropy of {unigram:.3f}", flush=True)
    return bool(loss > 0.8 * unigram)


def main() -> None:
    parts = {part.__name__: part for part in (losses, speed, masked)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of a turn")
    given = parser.parse_args()
    with harness.workspace("shakespeare") as (root, data):
        whole = "".join(data.texts(split)[0] for split in ("train", "validation", "test"))
        (root / "plays.txt").write_text(whole, "utf-8")
        missed = [parts[name](root, data, given) for name in given.parts]
    sys.exit(any(missed))


if __name__ == "__main__":
    main()
