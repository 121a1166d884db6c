"""Why a run must stay, though it was chosen for removal."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from meshrun.cache_files import read_cached_json
from meshrun.config import yaml_text
from meshrun.config.workspace import PARAMS
from meshrun.errors import InputError
from meshrun.formats.document import FORMAT
from meshrun.runs.contents import TRIALS
from meshrun.runs.references import AmbiguousError, Found, resolve
from meshrun.runs.summaries import RunSummary, is_running
from meshrun.tracking.failures import NotFoundError, StoreError
from meshrun.tracking.registry import registered_runs
from meshrun.tracking.store import Store


class Protection:
    """Its methods raise if MLflow cannot be asked, or params.yaml cannot be read."""

    def __init__(self, store: Store) -> None:
        self._store, self._workspace = store, store.workspace

    def of(self, run: RunSummary, *, named: bool) -> str | None:
        """`named` is whether the user has named it, or its study."""
        folders = [run.path, run.study or run.path]
        if any(map(is_running, folders)):
            return "it is running" if is_running(run.path) else "its study is running"
        if any(path.is_symlink() for path in folders):
            return "it is reached through a symbolic link"
        if run.run_id and (other := run.receipt.get("store")) != self._store.name:
            return (
                f"it was sent to MLflow at {other}, whose registry may need it. Use that store, "
                "or `meshrun sync` the run to this one"
            )
        reason = self.of_model(run.path, run.run_id, run.record.id if run.record else None)
        if reason or named:
            return reason
        if not run.record:
            return "its run.json cannot be read. Name it to remove it"
        if not run.path.resolve().is_relative_to(self._workspace.runs.resolve()):
            return "--out put it outside runs/. Name it to remove it"
        if not self._is_received(run):
            return "MLflow has not received it. Run `meshrun sync`, or name it to remove it"
        return None

    def of_model(self, path: Path | None, *ids: str | None) -> str | None:
        """`ids` are the run's, in MLflow and in run.json."""
        known = set(filter(None, ids))
        for each in known & self._registered.keys():
            return f"its model is registered, as {self._registered[each]}"
        for key, start in self._starts:
            if start.run_id in known or (path and start.path and path.samefile(start.path)):
                return f"{key} names it"
        return None

    def _is_received(self, run: RunSummary) -> bool:
        """Of a run whose command died, MLflow gets the rest when it is closed."""
        whole = run.receipt.get("offset") == run.folder.events.size
        whole = whole and not run.receipt.get("unsent")
        if run.run_id and self._store.exists and (whole or not run.closed):
            with suppress(NotFoundError), self._store.client() as client:
                return bool(client.get_run(run.run_id))
        return False

    @cached_property
    def _registered(self) -> dict[str, str]:
        return registered_runs(self._store)

    @cached_property
    def _starts(self) -> list[tuple[str, Found]]:
        """The runs that experiments, variants and sweeps start from, with what names each."""
        workspace, starts = self._workspace, []
        named = _init_from(yaml_text.read(workspace.params))
        references = [(f"{key} in {PARAMS}", reference) for key, reference in named]
        for key, reference in (*references, *_of_unfinished_sweeps(workspace.runs)):
            try:
                starts.append((key, resolve(reference, workspace, workspace.root, quiet=True)))
            except AmbiguousError as error:
                starts += [(key, found) for found in error.matches]
            except StoreError:
                raise
            except InputError:  # it names no run
                continue
        return starts


def _of_unfinished_sweeps(runs: Path) -> Iterator[tuple[str, str]]:
    for file in runs.glob(f"*/{TRIALS}"):
        if (sweep := read_cached_json(file, FORMAT)) and not sweep["concluded"]:
            for origin in sweep["origins"].values():
                yield f"init_from in the unfinished sweep {file.parent.name}", origin["reference"]


def _init_from(tree: object, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items() if isinstance(tree, Mapping) else ():
        if str(key).rpartition(".")[2] == "init_from" and isinstance(value, str | int | float):
            yield f"{prefix}{key}", str(value)
        yield from _init_from(value, f"{prefix}{key}.")
