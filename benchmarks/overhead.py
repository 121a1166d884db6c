"""What `meshrun train mnist` costs beside its work, and how soon the CLI answers. Linux only."""

import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import harness
from meshrun.training.run_folder import RunFolder


def anonymous_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(OSError, IndexError):  # it has just ended
                status = Path(f"/proc/{process.pid}/status").read_text()
                total += int(status.split("RssAnon:")[1].split()[0]) * 1024
    return total


def measure_train(root: Path, label: str) -> None:
    started, peak = time.perf_counter(), 0
    command = [*harness.MESHRUN, "train", "mnist", "--json"]
    with psutil.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            peak = max(peak, anonymous_bytes(run))
            time.sleep(0.1)
        result = json.load(run.stdout)
    wall = time.perf_counter() - started
    events = [event for event, _ in RunFolder(Path(result["run_dir"])).events.since(0)]
    scoring = sum(e.get("validation_seconds", 0) + e.get("test_seconds", 0) for e in events)
    work = result["compile_seconds"] + result["train_seconds"] + scoring
    print(
        f"train mnist, {label}: {wall:.1f} s = {result['compile_seconds']:.1f} compiling + "
        f"{result['train_seconds']:.1f} training + {scoring:.1f} evaluating + {wall - work:.1f} "
        f"else (target 25); peak memory {peak / 1e9:.2f} GB (target 2)",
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
    print(f"meshrun {' '.join(arguments)}: {harness.spread(seconds, '.2f')} s (target 1)")


def main() -> None:
    with harness.workspace() as (root, _):
        measure_train(root, "first run")
        measure_train(root, "second run")
        measure_answer(root, 0, "--help")
        params = root / "params.yaml"
        params.write_text(params.read_text().replace("batch_size: 128", "batch_sise: 128"))
        print("With a misspelt key in params.yaml:")
        measure_answer(root, 2, "train", "mnist")
        measure_answer(root, 2, "run", "train-mnist")


if __name__ == "__main__":
    main()
