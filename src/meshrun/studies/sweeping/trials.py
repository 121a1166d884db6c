"""trials.json: what a sweep was asked for, and how each of its trials has ended so far."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshrun.cache_files import read_cached_json, write_cached_json
from meshrun.config.grid import format_settings
from meshrun.config.workspace import Workspace
from meshrun.formats.document import FORMAT, Document
from meshrun.runs.contents import TRIALS


class Trial(Document):
    number: int  # from 1
    settings: dict[str, Any]
    status: str = "running"  # then ok, pruned, diverged, skipped or failed
    reason: str | None = None
    score: float | None = None  # of its kept model; if it was pruned, its best
    # For each validation: the share of its steps that were done, and the best score until then.
    curve: Sequence[Sequence[float]] = ()
    metrics: Mapping[str, float] | None = None
    folder: str | None = None  # within the sweep's
    mlflow_run_id: str | None = None

    @property
    def name(self) -> str:
        return f"trial {self.number}: {format_settings(self.settings)}"


class Progress(Document):
    version: int = FORMAT
    experiment: str
    overrides: dict[str, Any]
    vary: dict[str, list[Any]]
    seed: int
    prune: bool
    count: int  # of trials, in all
    inputs: dict[str, str]  # all that must be the same for it to go on
    origins: dict[str, Any]  # what each `init_from` stood for when it began
    trials: list[dict[str, Any]]
    concluded: bool

    def write(self, folder: Path) -> None:
        write_cached_json(folder / TRIALS, self.to_json())


def unfinished(workspace: Workspace, experiment: str) -> list[tuple[Path, Progress]]:
    """The newest first. A folder's name has its time."""
    files = sorted(workspace.runs.glob(f"{experiment}-sweep-*/{TRIALS}"), reverse=True)
    found = ((f.parent, Progress.from_json(read_cached_json(f, FORMAT) or {})) for f in files)
    return [
        (at, each) for at, each in found if each.experiment == experiment and not each.concluded
    ]
