"""What `meshrun train mnist` costs beside its work, and how soon the CLI answers. Linux only."""

import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import figures, harness, scripts
from meshrun.formats.run_folder import RunFolder


def measure_train(root: Path, label: str) -> None:
    result, wall, peak = harness.measured(root, "train", "mnist")
    events = [event.to_json() for event, _ in RunFolder(Path(result["run_dir"])).events.since(0)]
    scoring = sum(e.get("validation_seconds", 0) + e.get("test_seconds", 0) for e in events)
    work = result["compile_seconds"] + result["train_seconds"] + scoring
    print(
        f"train mnist, {label}: {wall:.1f} s = {result['compile_seconds']:.1f} compiling + "
        f"{result['train_seconds']:.1f} training + {scoring:.1f} evaluating + {wall - work:.1f} "
        f"else (target 25); peak memory {peak / 1e9:.2f} GB (target 2)",
        flush=True,
    )


def against_a_script(root: Path, rounds: int = 5) -> None:
    """Warm, and for a whole epoch, since some of that work is done while it trains."""

    def ours(engine: str) -> float:
        command = ["train", "mnist", f"--set=engine={engine}"]
        result, wall, _ = harness.measured(root, *command, memory=False)
        return float(wall - result["train_seconds"])

    def script() -> float:
        started, baseline = time.perf_counter(), scripts.BASELINES["PyTorch, channels_last"]
        with scripts.started(baseline, "mnist", "float32", scripts.ON_CPU) as plain:
            plain.ask(first_step=None)
        return time.perf_counter() - started

    turns: dict[str, Callable[[], float]] = {"the script": script}
    turns |= {engine: partial(ours, engine) for engine in ("jax", "torch")}
    seconds = {name: each[1:] for name, each in scripts.alternate(turns, 1 + rounds).items()}
    theirs = seconds.pop("the script")
    print(f"A PyTorch script that starts and takes one step: {figures.spread(theirs, '.1f')} s")
    for engine, each in seconds.items():
        ratios = [a / b for a, b in zip(each, theirs, strict=True)]
        print(
            f"train mnist on {engine}, besides its steps: {figures.spread(each, '.1f')} s, or "
            f"{figures.spread(ratios, '.2f')} of that (target 2)",
            flush=True,
        )


def measure_answer(root: Path, status: int, *arguments: str) -> None:
    seconds = []
    for _ in range(7):
        started = time.perf_counter()
        done = subprocess.run([*harness.MESHRUN, *arguments], cwd=root, capture_output=True)
        seconds.append(time.perf_counter() - started)
        if done.returncode != status:
            raise SystemExit(done.stderr.decode())
    print(f"meshrun {' '.join(arguments)}: {figures.spread(seconds, '.2f')} s (target 1)")


def main() -> None:
    with harness.workspace() as (root, _):
        measure_train(root, "first run")
        measure_train(root, "second run")
        against_a_script(root)
        measure_answer(root, 0, "--help")
        params = root / "params.yaml"
        params.write_text(params.read_text().replace("batch_size: 128", "batch_sise: 128"))
        print("With a misspelt key in params.yaml:")
        measure_answer(root, 2, "train", "mnist")
        measure_answer(root, 2, "run", "train-mnist")


if __name__ == "__main__":
    main()
