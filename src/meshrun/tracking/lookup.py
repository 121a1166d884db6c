"""Which of a store's runs a prefix of an id, or a model's URI, stands for."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from meshrun.errors import InputError
from meshrun.privacy import redact
from meshrun.tracking.store import Store


def every(search: Callable[..., Any]) -> Iterator[Any]:
    """What one of MLflow's searches finds, on all of its pages."""
    page = search(page_token=None)
    yield from page
    while page.token:
        yield from (page := search(page_token=page.token))


def runs_starting_with(store: Store, prefix: str) -> dict[str, str]:
    """Their names, by id. `prefix` is hexadecimal."""
    with store.asked_for(prefix) as client:
        experiments = [each.experiment_id for each in every(client.search_experiments)]
        search = partial(client.search_runs, experiments, f"attributes.run_id LIKE '{prefix}%'")
        return {run.info.run_id: run.info.run_name for run in every(search)} if experiments else {}


def run_of_model(store: Store, uri: str) -> str | None:
    if found := re.match(r"runs:/([0-9a-f]{32})(/|$)", uri):
        return found[1]
    if not uri.startswith("models:/"):
        raise InputError(
            f"{redact(uri)} names no run. A model URI that does is runs:/RUN_ID/model, "
            "models:/NAME/VERSION, models:/NAME@ALIAS or models:/MODEL_ID."
        )
    with store.asked_for(uri) as client:
        from mlflow.store.artifact.utils.models import get_model_name_and_version

        name, *version = get_model_name_and_version(client, uri)
        if not version:
            return client.get_logged_model(name).source_run_id or None
        return run_of_version(store, client.get_model_version(name, version[0]))


def run_of_version(store: Store, version: Any) -> str | None:
    """A user may register a model by its URI or its files' address alone, without its run."""
    if version.run_id:
        return str(version.run_id)
    if model := re.search(r"\bm-[0-9a-f]{32}\b", f"{version.model_id} {version.source}"):
        return run_of_model(store, f"models:/{model[0]}")
    found = re.search(r"/([0-9a-f]{32})(/|$)", version.source or "")
    return found[1] if found else None
