"""The folders of .meshrun/ that only save time."""

from pathlib import Path

from meshrun.config.workspace import Workspace
from meshrun.files import is_locked
from meshrun.runs.finding import run_folders
from meshrun.runs.summaries import is_running

_NAMES = (
    *("checksums", "compiled", "decoded", "downloads", "features"),
    *("modules", "shapes", "tokens", "unpacked", "weights"),
)
_NO_USERS = ("up.lock", "removal.lock", "prefect.lock", "mlflow.lock")  # of any cache


def caches(workspace: Workspace) -> list[Path]:
    """One that is a symbolic link is left out: other workspaces may share it."""
    paths = (workspace.home / ".meshrun" / name for name in _NAMES)
    return [path for path in paths if path.is_dir() and not path.is_symlink()]


def in_use(workspace: Workspace) -> bool:
    """Whether a command trains, prepares data or runs a model."""
    state = workspace.home / ".meshrun"
    locks = [*state.glob("*.lock"), *state.glob("scratch/*/.held")]
    held = (is_locked(path) for path in locks if path.name not in _NO_USERS)
    return any(held) or any(map(is_running, run_folders(workspace)))
