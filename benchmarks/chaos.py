"""Kill sharded two-process runs at seeded moments, and count how many end with the right weights.

It takes about half an hour. Arguments choose trials by their seeds, to run it in parts.
"""

import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import MESHRUN, empty_workspace, json_of, train
from meshrun.files import remove
from meshrun.formats import checkpoints
from meshrun.formats.events import StepEnded
from meshrun.formats.run_folder import RunFolder

TRIALS = 50
PARAMS = """\
datasets:
  shapes: {source: synthetic, image_size: 12, classes: 3, examples: 200, test_examples: 50}
  words: {source: text, path: words.txt}
experiments:
  classifier:
    dataset: shapes
    model: {name: sharded_cnn}
    processes: 2
    devices: 2
    sharding: fsdp
    batch_size: 24
    repeat: 10
    epochs: 2
    optimizer: {name: adam, learning_rate: 0.002}
    checkpoint_every: 5
  language:
    dataset: words
    objective: causal_lm
    model: {name: gpt, layers: 2, heads: 2, width: 32, dropout: 0.1}
    tokenizer: characters
    context: 16
    processes: 2
    devices: 2
    sharding: fsdp
    remat: true
    batch_size: 8
    steps: 120
    validate_every: 30
    keep: best
    optimizer: {name: adamw, learning_rate: 0.002, clip_norm: 1}
    checkpoint_every: 5
"""
EXPERIMENTS = ("classifier", "language")
VICTIMS = ("the command", "a worker", "every process")
BEFORE, STEPS, WRITING, AFTER = "before", "in the steps", "while a checkpoint is written", "after"
# What each trial aims at, by its seed. Where its kill fell is then read from the run folder.
AIMS = (*[STEPS, WRITING, STEPS] * 5, BEFORE, AFTER)
_LEAST_IN_TRAINING, _LEAST_WRITING = 40, 10


class Trial(NamedTuple):
    victim: str
    phase: str
    saved: int  # the step of the newest checkpoint by then
    weights: str


def trial(root: Path, arguments: Sequence[str], seed: int, last_step: int) -> Trial:
    folder, chance = RunFolder(root / "chaos"), random.Random(seed)
    command = [*MESHRUN, "train", *arguments, "--out", str(folder.path), "--json"]
    victim, aim, state = VICTIMS[seed % len(VICTIMS)], AIMS[seed % len(AIMS)], None
    while not state:  # the run may end before the moment comes
        remove(folder.path)
        process = psutil.Popen(
            command, cwd=root, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        step = {BEFORE: 0, AFTER: last_step}.get(aim, chance.randint(1, last_step * 3 // 4))
        while process.poll() is None and _saved(folder) < step:
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 3 if aim in (BEFORE, AFTER) else 0.05))
        while process.poll() is None and not state:
            state = _strike(process, folder, victim, aim, chance)
        status = process.wait()
    if victim == "a worker" and status:
        raise RuntimeError(f"trial {seed}: the run did not outlive its worker")
    result = json_of([*command, "--resume"], root)
    taken = [event.step for event in folder.events.of_kind(StepEnded)]
    weights = result["weights_sha256"] if taken == list(range(1, last_step + 1)) else ""
    saved, is_writing = state
    phase = WRITING if is_writing else {0: BEFORE, last_step: AFTER}.get(saved, STEPS)
    return Trial(victim, phase, saved, weights)


def _saved(folder: RunFolder) -> int:
    newest = checkpoints.newest_first(folder.checkpoints)
    return int(newest[0].name.removeprefix("step-")) if newest else 0


def _is_writing(folder: RunFolder) -> bool:
    return any(folder.checkpoints.glob(".draft-*"))


def _strike(
    process: psutil.Process, folder: RunFolder, victim: str, aim: str, chance: random.Random
) -> tuple[int, bool] | None:
    """All are paused first, so that the folder shows the moment of the kill."""
    paused = []
    with suppress(psutil.NoSuchProcess):
        everyone, deadline = [process, *process.children(recursive=True)], time.monotonic() + 1
        while aim == WRITING and not _is_writing(folder) and time.monotonic() < deadline:
            time.sleep(0.001)
        for each in reversed(everyone):
            each.suspend()
            paused.append(each)
    state = _saved(folder), _is_writing(folder)
    is_killed = (
        process in paused and (state[1] or aim != WRITING) and _kill(process, victim, chance)
    )
    for each in paused:
        with suppress(psutil.NoSuchProcess):
            each.resume()
    time.sleep(0.01)
    return state if is_killed else None


def _kill(process: psutil.Process, victim: str, chance: random.Random) -> bool:
    with suppress(psutil.NoSuchProcess):
        descendants = process.children(recursive=True)
        if victim == "a worker":
            workers = [p for p in descendants if "meshrun.training.worker" in p.cmdline()[:4]]
            workers = [p for p in workers if ".hosts" in p.cmdline()[-1]]
            chosen = [chance.choice(workers)] if workers else []
        else:
            chosen = [process, *(descendants if victim == "every process" else [])]
        for each in chosen:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        return bool(chosen)
    return False


def main(seeds: Sequence[int]) -> None:
    with empty_workspace() as root:
        (root / "params.yaml").write_text(PARAMS)
        (root / "words.txt").write_text("".join(random.Random(0).choices("abcde fgh", k=9000)))
        unbroken = {name: train(root, name) for name in EXPERIMENTS}
        right, phases = 0, Counter[str]()
        for seed in seeds:
            whole = unbroken[name := EXPERIMENTS[seed % len(EXPERIMENTS)]]
            ended = trial(root, [name], seed, whole["steps"])
            right += (same := ended.weights == whole["weights_sha256"])
            phases[ended.phase] += 1
            print(
                f"{seed:2} {name}: killed {ended.victim} {ended.phase}, with step {ended.saved} "
                f"saved: {'right' if same else 'WRONG'}",
                flush=True,
            )
    print(f"{right} of {len(seeds)} ended with the right weights. The kills fell: {dict(phases)}")
    too_few = (
        phases[STEPS] + phases[WRITING] < _LEAST_IN_TRAINING or phases[WRITING] < _LEAST_WRITING
    )
    sys.exit(right != len(seeds) or (len(seeds) == TRIALS and too_few))


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or range(TRIALS))
