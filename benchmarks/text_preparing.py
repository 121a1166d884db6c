"""`python -m benchmarks.text_preparing`: the speed and memory of preparing and tokenising text."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import meshrun
from benchmarks import harness
from meshrun import progress
from meshrun.config.experiment import Experiment
from meshrun.launch.memory import MemoryPeak
from meshrun.planning.text import tokenised

FILES = {"one file": "corpus.txt", "JSON Lines": "corpus.jsonl", "CSV": "corpus.csv"}
WORDS, TARGET = 30_000, 1.3


def documents() -> Iterator[str]:
    """Of 20 to 200 made-up words, whose frequencies follow Zipf's law."""
    random, letters = np.random.default_rng(0), list("eeetttaaooiinnsshrdlucmfwypgbé")
    words = np.array(
        ["".join(random.choice(letters, size)) for size in random.integers(1, 10, WORDS)], object
    )
    while True:
        ends = np.cumsum(random.integers(20, 200, 1000))
        ranks = (WORDS ** random.random(ends[-1])).astype(int) - 1
        yield from (" ".join(each) + "." for each in np.split(words[ranks], ends[:-1]))


def write(root: Path, file: str, size: int) -> None:
    with (root / file).open("wb") as stream:
        stream.write(b"text\n" * file.endswith(".csv"))
        for text in documents():
            line = json.dumps({"text": text}, ensure_ascii=False) if "json" in file else text
            stream.write(f"{line}\n".encode())
            if stream.tell() >= size:
                break
    params = {"datasets": {"corpus": {"source": "text", "path": file}}}
    (root / "params.yaml").write_text(json.dumps(params))


def work(tokenizer: str) -> None:
    """The process that is measured. It prints the seconds of each step."""
    keys = {"dataset": "corpus", "model": "gpt", "objective": "causal_lm", "tokenizer": tokenizer}
    dataset, started = meshrun.load_dataset("corpus"), time.perf_counter()
    data, prepared = meshrun.prepare(dataset), time.perf_counter()
    tokenised(Experiment.parse(keys, "corpus"), data, dataset.workspace)
    print(json.dumps([prepared - started, time.perf_counter() - prepared]))


def measure(file: str, size: int, tokenizer: str) -> int:
    """With empty caches. Returns the peak of anonymous memory."""
    peak, repository = MemoryPeak(listed_every=5), str(Path(__file__).parents[1])
    program = (
        f"import sys; sys.path.append({repository!r}); "
        f"from benchmarks.text_preparing import work; work({tokenizer!r})"
    )

    def sample() -> int:
        peak.sample(os.getpid())
        return peak.bytes

    with harness.empty_workspace() as root:
        write(root, file, size)
        with harness.sampling(sample):
            preparing, tokenising = harness.json_of([sys.executable, "-c", program], root)
    print(
        f"  {progress.size(size)}: prepared at {size / 1e6 / preparing:.1f} MB/s, tokenised at "
        f"{size / 1e6 / tokenising:.1f} MB/s, in {peak.bytes / 1e6:,.0f} MB",
        flush=True,
    )
    return peak.bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs=2, default=["100MB", "1GB"], metavar="SIZE")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    try:
        sizes = [progress.parse_size(size, "--sizes") for size in arguments.sizes]
    except meshrun.InputError as error:
        parser.error(str(error))
    folder = Path(arguments.tokenizer)
    tokenizer = str(folder.resolve()) if folder.exists() else arguments.tokenizer
    print(meshrun.detect_hardware(), flush=True)
    for kind, file in FILES.items():
        print(f"As {kind}, with {tokenizer}:", flush=True)
        small, large = (measure(file, size, tokenizer) for size in sizes)
        print(f"  memory grows {large / small:.2f} times (target: under {TARGET})")


if __name__ == "__main__":
    main()
