"""Where a workspace keeps things."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meshrun.errors import InputError
from meshrun.files import scratch_in

PARAMS = "params.yaml"


class Revision(NamedTuple):
    commit: str
    owner: Path  # the workspace whose repository has it


@dataclass(frozen=True)
class Workspace:
    root: Path
    revision: Revision | None = None  # where `root` is a checkout of one

    def __post_init__(self) -> None:
        object.__setattr__(self, "root", Path(self.root).absolute())  # workers run in the root

    @classmethod
    def find(cls) -> "Workspace":
        """The nearest folder, from the current one up, that has a params.yaml."""
        here = Path.cwd()
        for folder in (here, *here.parents):
            if (folder / PARAMS).is_file():
                return cls(folder)
        raise InputError(
            f"there is no {PARAMS} in {here} or above it. "
            "Change to a workspace, or make one with `meshrun init DIR`."
        )

    @property
    def params(self) -> Path:
        return self.root / PARAMS

    @property
    def home(self) -> Path:
        """Where runs and stores live: the root, unless that is a throw-away copy.

        `dvc exp run --temp` and `--queue` work in a copy under the real workspace's .dvc/tmp,
        which DVC deletes afterwards.
        """
        if self.revision:
            return self.revision.owner
        real = os.environ.get("DVC_ROOT")
        if real and self.root.is_relative_to(Path(real, ".dvc")):
            return Path(real)
        return self.root

    @property
    def dvc_root(self) -> Path:
        """Where prepared data lies, under DVC. A revision's checkout has no cache or remote."""
        return self.revision.owner if self.revision else self.root

    @property
    def runs(self) -> Path:
        return self.home / "runs"

    def locate(self, path: str) -> Path:
        """A path of params.yaml. A throw-away copy lacks what git does not track."""
        relative = os.path.expanduser(path)  # noqa: PTH111 - it leaves an unknown ~user alone
        return self.root / relative if (self.root / relative).exists() else self.home / relative

    def state(self, name: str) -> Path:
        """A path under .meshrun/, for caches, locks and the servers' files."""
        folder = self.home / ".meshrun"
        folder.mkdir(exist_ok=True)
        return folder / name

    def scratch(self) -> AbstractContextManager[Path]:
        """A temporary folder on the workspace's disk, since the system's may be in memory."""
        return scratch_in(self.state("scratch"))
