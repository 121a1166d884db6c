"""Record prepared data in DVC, as `dvc repro` or `dvc add` would have."""

import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from meshrun.config import yaml_text
from meshrun.config.workspace import Workspace
from meshrun.data.prepared import PreparedData
from meshrun.errors import InputError, TransientError
from meshrun.progress import log

_QUEUE_SECONDS = 600
_BUSY = ("Unable to acquire lock", "is busy, it is being blocked by")


def call(root: Path, *arguments: str) -> None:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "dvc", *arguments],
        cwd=root,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        busy = any(sign in done.stderr for sign in _BUSY)
        message = f"`dvc {' '.join(arguments)}` failed: {done.stderr.strip()}"
        raise (TransientError if busy else InputError)(message)


def record(workspace: Workspace, data: PreparedData, stage: str | None, *, new: bool) -> None:
    """Put `data` in DVC's cache, and its hash in dvc.lock under `stage`, or else in a .dvc file.

    DVC is started only for data that is `new` here (a fresh clone has hashes and no cache) or whose
    hash is not recorded. So a run on prepared data never collides with a `dvc repro`.
    """
    root = workspace.root
    if not (root / ".dvc").is_dir() or not any(
        (p / ".git").exists() for p in (root, *root.parents)
    ):
        log.warning("DVC does not keep this data: run `git init` and `dvc init` in %s.", root)
        return
    pointer = data.folder.with_name(f"{data.folder.name}.dvc")
    deadline, waiting = time.monotonic() + _QUEUE_SECONDS, False
    with FileLock(workspace.state("dvc.lock")):
        while new or data.dvc_hash not in _recorded(root, stage, pointer):
            if not stage and not pointer.exists():
                # `dvc add` would do the same, but only while every stage of dvc.yaml is sound.
                pointer.write_text(f"outs:\n- path: '{data.folder.name}'\n  hash: md5\n")
            try:
                call(root, "commit", "--force", stage or str(pointer.relative_to(root)))
                return
            except TransientError:
                if time.monotonic() > deadline:
                    raise
                if not waiting:
                    log.info("Waiting for another DVC command to finish with the data.")
                waiting = True
                time.sleep(1)


def _recorded(root: Path, stage: str | None, pointer: Path) -> list[str]:
    file = root / "dvc.lock" if stage else pointer
    entry: Any = yaml_text.read(file) if file.exists() else None
    if not isinstance(entry, Mapping):
        return []
    if stage:
        entry = entry.get("stages", {}).get(stage, {})
    return [output.get("md5") for output in entry.get("outs", [])]
