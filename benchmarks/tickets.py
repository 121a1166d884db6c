"""The experiment `tickets` against a plain script, on a CPU: test accuracy, and time.

Each is timed once, from its command's start to its end, on the same splits. The model has been
downloaded, and meshrun's other caches are empty: it traces and compiles.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import huggingface_hub

import meshrun
from benchmarks import harness, scripts

LEAST_ACCURACY, MOST_TIME = 0.92, 1.0
_FILES = ["config.json", "model.safetensors", "tokenizer*.json", "special_tokens_map.json"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Banking77's train.csv and test.csv")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    print(meshrun.detect_hardware(), flush=True)
    with harness.empty_workspace() as root:
        (root / "tickets").symlink_to(given.folder.resolve())
        job = meshrun.load("tickets", workspace=meshrun.Workspace(root))
        huggingface_hub.snapshot_download(job.config.model["id"], allow_patterns=_FILES)
        started = time.perf_counter()
        ours = harness.train(root, "tickets", f"epochs={given.epochs}", *given.set)
        ours["seconds"] = time.perf_counter() - started

        data = meshrun.prepare(job.dataset)
        splits = {
            name: list(zip(data.texts(name), data.labels(name).tolist(), strict=True))
            for name in data.manifest["splits"]
        }
        (file := root / "splits.json").write_text(json.dumps(splits))
        module, env = "benchmarks.baselines.torch_tickets", scripts.ON_CPU | {"USE_TORCH_XLA": "0"}
        command = [sys.executable, "-m", module, str(file), str(given.epochs)]
        started = time.perf_counter()
        theirs = harness.json_of(command, root, scripts.environment("torch", env))
        theirs["seconds"] = time.perf_counter() - started
    line = "{seconds:,.0f} s; {validation_accuracy:.2%} on validation, {test_accuracy:.2%} on test"
    print(f"meshrun, {ours['engine']}: {line.format_map(ours)}")
    print("  {train_seconds:,.0f} s in steps, {compile_seconds:,.0f} s compiling".format_map(ours))
    print(f"The script: {line.format_map(theirs)}")
    ratio = ours["seconds"] / theirs["seconds"]
    print(
        f"Time ÷ the script's: {ratio:.2f}. The targets are {MOST_TIME} and {LEAST_ACCURACY:.0%}."
    )
    sys.exit(ratio > MOST_TIME or ours["test_accuracy"] < LEAST_ACCURACY)


if __name__ == "__main__":
    main()
