"""Find the files that one of MLflow's URIs stands for.

MLflow's own download of a runs:/ URI reports every failure as "does not exist". Here a thing is
absent only if a listing has succeeded without it.
"""

import posixpath
from typing import Any, NamedTuple

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.runs_artifact_repo import RunsArtifactRepository
from mlflow.store.artifact.utils.models import get_model_name_and_version

from meshrun.tracking.failures import NotFoundError

REMOVED = "model_removed"  # a tag of a run and of its logged model, whose files are gone


class Artifact(NamedTuple):
    repository: Any
    path: str  # in the repository; empty for all of it
    size: int


def find(client: MlflowClient, uri: str) -> Artifact | None:
    # MLflow would look a models:/ URI up in the process's default store, whichever it is given.
    if uri.startswith("models:/") and not str(client.tracking_uri).startswith("databricks"):
        name, *version = get_model_name_and_version(client, uri)
        if version:
            return find(client, client.get_model_version_download_uri(name, version[0]))
        return _in_model(client, client.get_logged_model(name), "")
    if not uri.startswith("runs:/"):
        return _listed(client, uri, "")
    run_id, path = RunsArtifactRepository.parse_runs_uri(uri)
    path = (path or "").strip("/")
    root = RunsArtifactRepository.get_underlying_uri(f"runs:/{run_id}", client.tracking_uri)
    return _listed(client, root, path) or _of_logged_model(client, run_id, path)


def _of_logged_model(client: MlflowClient, run_id: str, path: str) -> Artifact | None:
    """Of a run's models of one name, the newest counts."""
    name, _, inside = path.partition("/")
    outputs = client.get_run(run_id).outputs
    for output in sorted(outputs.model_outputs if outputs else [], key=lambda each: -each.step):
        if (model := client.get_logged_model(output.model_id)).name == name:
            return _in_model(client, model, inside)
    return None


def _in_model(client: MlflowClient, model: Any, path: str) -> Artifact | None:
    if not (found := _listed(client, model.artifact_location, path)) and REMOVED in model.tags:
        raise NotFoundError(
            f"the model of the run {model.source_run_id} was removed by `meshrun clean`. To train "
            f"it again, start with `meshrun restore {model.source_run_id}`."
        )
    return found


def _listed(client: MlflowClient, root: str, path: str) -> Artifact | None:
    store = client.tracking_uri
    repository = get_artifact_repository(root, tracking_uri=store, registry_uri=store)
    entries = repository.list_artifacts(posixpath.dirname(path) or None)
    found = [entry for entry in entries if not path or entry.path == path]
    return Artifact(repository, path, _size(repository, found)) if found else None


def _size(repository: Any, entries: list[Any]) -> int:
    return sum(
        _size(repository, repository.list_artifacts(entry.path))
        if entry.is_dir
        else entry.file_size or 0
        for entry in entries
    )
