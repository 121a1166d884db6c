"""The copies of a run's model that the workspace's own store has, in mlartifacts/."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlparse

from meshrun.tracking.failures import NotFoundError
from meshrun.tracking.store import Store


def model_copies(store: Store, run_id: str | None) -> dict[str, Path]:
    """Their folders, by the logged model's id. A resumed run may have several."""
    if not run_id or store.is_server or not store.exists:
        return {}
    found, root = {}, (store.workspace.home / "mlartifacts").resolve()
    with suppress(NotFoundError), store.client() as client:
        outputs = client.get_run(run_id).outputs
        for output in outputs.model_outputs if outputs else []:
            with suppress(NotFoundError), store.client():
                model = client.get_logged_model(output.model_id)
                address = urlparse(model.artifact_location)
                path = Path(unquote(address.path))
                # The user may have logged models of their own to the run.
                ours = "weights_sha256" in model.tags or not path.exists()
                ours = ours or (path / "code" / "meshrun_classifier.py").exists()
                if ours and address.scheme == "file" and path.resolve().is_relative_to(root):
                    found[model.model_id] = path
    return found


def mark_removed(store: Store, run_id: str, model_id: str) -> None:
    with store.client() as client:
        from meshrun.tracking.artifacts import REMOVED

        client.set_logged_model_tags(model_id, {REMOVED: "by meshrun clean"})
        if client.get_run(run_id).info.lifecycle_stage == "active":  # a deleted run takes no tag
            client.set_tag(run_id, REMOVED, "by meshrun clean")
