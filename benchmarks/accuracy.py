"""Test accuracy of the shipped MNIST experiments."""

import statistics

from benchmarks import harness


def main() -> None:
    with harness.workspace() as (root, _):

        def score(experiment: str, seed: int) -> float:
            run = harness.train(root, experiment, f"seed={seed}")
            print(
                "  {experiment}, seed {0}: test {test_accuracy:.2%}, validation "
                "{validation_accuracy:.2%}, {train_seconds:.0f} s at {images_per_second:,.0f} "
                "images/s on {devices} devices".format(seed, **run),
                flush=True,
            )
            return float(run["test_accuracy"])

        scores = [score("mnist", seed) for seed in range(5)]
        mean, lowest = statistics.mean(scores), min(scores)
        print(f"mnist: mean {mean:.2%} (target 99.2%), lowest {lowest:.2%} (target 99.0%)")
        print(f"mnist-sharded: {score('mnist-sharded', 0):.2%} (target 98.91%)")


if __name__ == "__main__":
    main()
