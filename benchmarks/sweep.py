"""Ten trials of `meshrun sweep` on mnist-5k, against `meshrun train` for each of their settings."""

import sys
from pathlib import Path
from typing import Any

from benchmarks import figures, harness

VARY = "--vary=optimizer.learning_rate=log:1e-3..1e-1", "--vary=optimizer.weight_decay=0..0.2"
ROUNDS, TARGET = 3, 0.6


def swept(root: Path, seed: int, *flags: str) -> tuple[list[Any], float]:
    arguments = "sweep", "mnist-5k", *VARY, "--trials=10", f"--seed={seed}", *flags
    result, seconds, _ = harness.measured(root, *arguments, memory=False)
    return result["trials"], seconds


def trained(root: Path, trials: list[Any]) -> float:
    sets = ([f"--set={key}={x}" for key, x in each["settings"].items()] for each in trials)
    return sum(harness.measured(root, "train", "mnist-5k", *each, memory=False)[1] for each in sets)


def main() -> None:
    ratios: dict[str, list[float]] = {"with pruning": [], "without pruning": []}
    with harness.workspace("mnist-5k") as (root, _):
        harness.train(root, "mnist-5k")  # so that both sides find the compiled step on disk
        for seed in range(ROUNDS):
            trials, whole = swept(root, seed, "--no-prune")
            commands = trained(root, trials)
            trials, pruning = swept(root, seed)
            pruned = sum(each["status"] == "pruned" for each in trials)
            print(
                f"ten commands {commands:.1f} s; the sweep {whole:.1f} s, and {pruning:.1f} s "
                f"with {pruned} trials pruned",
                flush=True,
            )
            ratios["with pruning"].append(pruning / commands)
            ratios["without pruning"].append(whole / commands)
    for name, values in ratios.items():
        print(f"sweep ÷ ten commands, {name}: {figures.spread(values, '.2f')}; target {TARGET}")
    sys.exit(max(ratios["with pruning"]) >= TARGET)


if __name__ == "__main__":
    main()
