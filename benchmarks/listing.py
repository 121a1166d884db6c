"""How long `meshrun runs` takes on 1,000 run folders, each a copy of a real run's."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
import uuid
from pathlib import Path

from benchmarks.figures import spread
from benchmarks.harness import MESHRUN, empty_workspace, train
from meshrun.formats.run_folder import RunFolder

RUNS, STEPS, ROUNDS, TARGET_SECONDS = 1000, 20_000, 7, 1
COMMANDS = [["runs"], ["runs", "--all", "--sort", "validation_loss"], ["runs", "--json"]]


def lengthen(run: RunFolder) -> None:
    """Give it the log of `STEPS` steps, and the three checkpoints that such a run has."""
    lines = run.events.path.read_bytes().splitlines(keepends=True)
    first = next(at for at, line in enumerate(lines) if line.startswith(b'{"event": "step"'))
    run.events.path.write_bytes(b"".join([*lines[:first], lines[first] * STEPS, *lines[first:]]))
    newest = max(run.checkpoints.iterdir())
    for step in range(3 - len(list(run.checkpoints.iterdir()))):
        shutil.copytree(newest, run.checkpoints / f"step-{step:08}")


def multiply(run: RunFolder, count: int) -> None:
    """Each copy has its own ids and settings, and one in twenty was killed within an epoch.

    The other files are hard links, or the copies would take tens of gigabytes.
    """
    record, receipt = (json.loads(file.read_bytes()) for file in (run.record, run.receipt))
    log = run.events.path.read_bytes()
    (cut := run.path.parent / "killed.jsonl").write_bytes(log[: len(log) // 2])
    for number in range(1, count):
        copy = RunFolder(run.path.with_name(f"{run.path.name}-{number}"))
        shutil.copytree(run.path, copy.path, copy_function=os.link)
        record |= {"id": uuid.uuid4().hex, "name": copy.path.name, "created": time.time()}
        record["experiment"]["seed"] = number % 5
        record["experiment"]["optimizer"]["learning_rate"] = number / 1e5
        receipt["run_id"] = uuid.uuid4().hex
        for file, document in [(copy.record, record), (copy.receipt, receipt)]:
            file.unlink()
            file.write_text(json.dumps(document, indent=2))
        if number % 20 == 0:
            copy.events.path.unlink()
            copy.events.path.hardlink_to(cut)


def seconds(root: Path, arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([*MESHRUN, *arguments], cwd=root, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    with empty_workspace() as root:
        run = RunFolder(Path(train(root, "mnist-5k", "epochs=1")["run_dir"]))
        lengthen(run)
        multiply(run, RUNS)
        files = [path for path in run.path.rglob("*") if path.is_file()]
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        print(f"{RUNS:,} runs, each of {len(files)} files and {megabytes:.0f} MB")
        missed = False
        for arguments in COMMANDS:
            times = [seconds(root, arguments) for _ in range(ROUNDS)]
            missed |= (slow := statistics.median(times) > TARGET_SECONDS)
            target = f"the target is {TARGET_SECONDS} s{': MISSED' * slow}"
            print(f"meshrun {' '.join(arguments)}: {spread(times, '.2f')} s; {target}")
    sys.exit(missed)


if __name__ == "__main__":
    main()
