"""Deliver the runs that MLflow missed, and close those whose process died."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, MeshrunError
from meshrun.pipeline.result import write_result
from meshrun.pipeline.run import claim, end_run
from meshrun.progress import log
from meshrun.tracking.courier import explain
from meshrun.tracking.delivery import Delivery, is_delivered
from meshrun.tracking.store import Store
from meshrun.training.run_folder import RunFolder


def sync(workspace: Workspace, paths: Sequence[Path] = ()) -> list[dict[str, str | None]]:
    """Look at `paths`, or at every run under runs/. Returns the runs that were delivered."""
    found = paths or [record.parent for record in sorted(workspace.runs.glob("*/run.json"))]
    delivered = []
    for folder in (RunFolder(path.absolute()) for path in found):
        delivery = Delivery(Store(workspace), folder)
        with ExitStack() as stack:
            try:
                stack.enter_context(claim(folder))
            except InputError:
                log.info("%s is still running.", folder.path)
                continue
            status = folder.events.last("status")
            if status is None or status["status"] == "RUNNING":
                end_run(folder, "KILLED", "its process died without a word, as by SIGKILL")
            if is_delivered(folder):
                continue
            try:
                delivery.push()
            except Exception as error:
                raise MeshrunError(
                    f"MLflow at {delivery.store.name} did not take {folder.path}: {explain(error)}"
                ) from None
            write_result(folder, delivery)
            delivered.append({"run_dir": str(folder.path), "mlflow_run_id": delivery.run_id})
    return delivered
