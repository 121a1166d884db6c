"""A workspace of real runs, made without training: the first release's, with its MLflow store."""

import json
import shutil
import uuid

from meshrun.formats.events import Status
from meshrun.formats.run_folder import RunFolder
from meshrun.tracking.store import Store
from tests.tracking.stores import recorded_workspace
from tests.workspaces import read


class Recorded:
    """`own` has four runs and `built_in` three, the oldest first.

    The last of each is registered, and the one before it was stopped by `stop_at_step`.
    """

    def __init__(self, root):
        self.root, self.workspace = root, recorded_workspace(root)[0]
        self.own, self.built_in = (sorted(root.glob(f"runs/{x}-*")) for x in ("own", "built-in"))

    def mlflow(self):
        return Store(self.workspace).connect()

    def files(self):
        """The size of each, apart from MLflow's database and locks."""
        found = (path for path in self.root.rglob("*") if path.is_file())
        kept = (path for path in found if path.name != "mlflow.db" and path.suffix != ".lock")
        return {path: path.lstat().st_size for path in kept}

    def study(self, children, kind="compare", status="FINISHED"):
        """Move runs into a new study's folder."""
        folder = RunFolder(self.root / "runs" / f"own-{kind}-{uuid.uuid4().hex[:4]}")
        folder.path.mkdir()
        shutil.copy(children[0] / "run.json", folder.record)
        link = {"id": uuid.uuid4().hex, "name": folder.path.name, "created": 1.0}
        edit(folder.record, **link, data=None, code={}, experiment={}, tags={"kind": kind})
        for name in (f"{kind}.json", "report.html"):
            (folder.path / name).write_text("{}")
        folder.events.append(Status(status=status, reason=None))
        moved = [path.rename(folder.path / f"0{n}-child") for n, path in enumerate(children, 1)]
        for path in moved:
            edit(path / "run.json", parent=link)
        return folder.path, moved


def run_id(folder):
    return read(folder / "mlflow.json")["run_id"]


def edit(file, **fields):
    file.write_text(json.dumps(read(file) | fields))


def set_keys(folder, **keys):
    edit(folder / "run.json", experiment=read(folder / "run.json")["experiment"] | keys)


def set_scores(folder, **scores):
    log = folder / "events.jsonl"
    events = [json.loads(line) for line in log.read_text().splitlines()]
    for event in events:
        prefix = {"trained": "validation", "evaluated": "test"}.get(event["event"], "none")
        event |= {name: value for name, value in scores.items() if name.startswith(prefix)}
    log.write_text("".join(f"{json.dumps(event)}\n" for event in events))


def cut_short(folder, steps=0):
    """As if its command had died, `steps` steps after its last validation."""
    lines = (folder / "events.jsonl").read_text().splitlines(keepends=True)
    end = next(at for at, line in enumerate(lines) if '"event": "trained"' in line)
    step = next(line for line in reversed(lines) if '"event": "step"' in line)
    (folder / "events.jsonl").write_text("".join([*lines[:end], step * steps, '{"event": "st']))
    for name in ("result.json", "model.keras"):
        (folder / name).unlink()
