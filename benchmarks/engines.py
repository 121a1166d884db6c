"""How far engines drift apart under Adam, and the reference workloads of the other two engines."""

import statistics
from pathlib import Path

from benchmarks import harness
from meshrun.engines import ENGINES
from meshrun.reports import tables

_SEEDS = 3


def adam_spread(root: Path) -> None:
    command = ["compare", "mnist", f"--vary=engine={','.join(ENGINES)}", f"--seeds={_SEEDS}"]
    comparison = harness.json_of([*harness.MESHRUN, *command, "--json"], root)
    print(tables.comparison(comparison))
    variants = comparison["variants"]
    gaps = []
    for seed in range(_SEEDS):
        scores = [v["result"]["test_accuracy"] for v in variants if v["settings"]["seed"] == seed]
        gaps.append(100 * (max(scores) - min(scores)))
        print(f"  seed {seed}: test accuracy {', '.join(f'{score:.2%}' for score in scores)}")
    print(
        f"Engines differ by {statistics.mean(gaps):.2f} points a seed, at most {max(gaps):.2f}",
        flush=True,
    )


def main() -> None:
    with harness.workspace() as (root, _):
        adam_spread(root)
        for experiment, target in [
            ("mnist-tpu", " (target 97.7%)"),
            ("resnet50-synthetic-small", ""),
        ]:
            print(
                "{experiment}: validation {validation_accuracy:.2%}{0}, test {test_accuracy:.2%}, "
                "{images_per_second:,.1f} images/s on {devices} devices, {compile_seconds:.0f} s "
                "compiling, {train_seconds:.0f} s training".format(
                    target, **harness.train(root, experiment)
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
