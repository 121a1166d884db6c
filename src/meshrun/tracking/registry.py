"""An experiment's model in MLflow's registry, which also remembers its last decision.

Retraining keeps no state of its own, so any machine that has the same store goes on from it.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from meshrun.errors import InputError
from meshrun.tracking.failures import NotFoundError
from meshrun.tracking.lookup import every, run_of_version
from meshrun.tracking.store import Store

ALIAS = "champion"
_FORMAT = 1
_LAST = "last_decision"
_TURN_SECONDS = 120  # after which a promotion that is still pending counts as abandoned


@dataclass(frozen=True)
class Version:
    number: int
    run_id: str | None
    tags: dict[str, str]
    created: float

    @classmethod
    def of(cls, found: Any) -> "Version":
        created = found.creation_timestamp / 1000
        return cls(int(found.version), found.run_id or None, dict(found.tags), created)

    @property
    def decision(self) -> dict[str, Any] | None:
        """The decision that promoted it. None if a user set the alias."""
        return _from_tag(self.tags.get("decision"))


class Registry:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name

    def _model(self) -> Any:
        with suppress(NotFoundError), self.store.client() as client:
            return client.get_registered_model(self.name)

    def champion(self) -> Version | None:
        model = self._model()
        if not (number := model and model.aliases.get(ALIAS)):
            return None
        with self.store.client() as client:
            return Version.of(client.get_model_version(self.name, str(number)))

    def versions(self) -> list[Version]:
        """The oldest first."""
        return sorted(self._search(f"name = '{self.name}'"), key=lambda each: each.number)

    def is_registered(self, run_id: str) -> bool:
        """Under any name."""
        return any(self._search(f"run_id = '{run_id}'"))

    def _search(self, query: str) -> list[Version]:
        with self.store.client() as client:
            return list(map(Version.of, every(partial(client.search_model_versions, query, 1000))))

    def last_decision(self) -> dict[str, Any] | None:
        """It has `unfinished` set if a crash came between a promotion and `remember`."""
        model, champion = self._model(), self.champion()
        noted = _from_tag(model.tags.get(_LAST)) if model else None
        own = champion and champion.decision
        is_later = own and (not noted or own["number"] > noted["number"])
        return own | {"unfinished": True} if own and is_later else noted

    def remember(self, decision: Mapping[str, Any]) -> None:
        self._create()
        with self.store.client() as client:
            client.set_registered_model_tag(self.name, _LAST, _to_tag(decision))

    def tag(self, version: Version, key: str, value: str) -> None:
        with self.store.client() as client:
            client.set_model_version_tag(self.name, str(version.number), key, value)

    def set_champion(self, version: Version) -> None:
        with self.store.client() as client:
            client.set_registered_model_alias(self.name, ALIAS, str(version.number))

    def promote(
        self,
        run_id: str,
        replacing: Version | None,
        decision: Mapping[str, Any],
        figures: Mapping[str, Any],
        description: str,
    ) -> Version | None:
        """Register the run's model as the champion; None if `replacing` no longer is.

        MLflow has no compare-and-swap, but it numbers versions one at a time. So version numbers
        order promotions: each waits for the pending ones before it, then checks the alias again.
        """
        if not self._is_champion(replacing):
            return None
        tags = {key: str(value) for key, value in figures.items() if value is not None}
        tags |= {"decision": _to_tag(decision), "status": "pending"}
        tags |= {"replaces": str(replacing.number)} if replacing else {}
        version = self._register(run_id, tags, description)
        self._wait_for_turn(version)
        if not self._is_champion(replacing):
            self.tag(version, "status", "withdrawn")
            return None
        self.set_champion(version)
        self.tag(version, "status", "promoted")
        return version

    def _is_champion(self, version: Version | None) -> bool:
        champion = self.champion()
        return (champion and champion.number) == (version and version.number)

    def _create(self) -> None:
        if self._model() is None:
            with self.store.client() as client, _ignoring("RESOURCE_ALREADY_EXISTS"):
                client.create_registered_model(self.name)

    def _register(self, run_id: str, tags: dict[str, str], description: str) -> Version:
        self._create()
        for version in self.versions():  # an earlier call may have been interrupted
            if version.run_id == run_id and version.tags.get("status") == "pending":
                self.tag(version, "status", "withdrawn")
        with self.store.client() as client:
            outputs: Any = client.get_run(run_id).outputs
            model_id = outputs.model_outputs[0].model_id
            # Given models:/ID, a database store would look it up in the process's default store.
            source = client.get_logged_model(model_id).artifact_location
            created = client.create_model_version(
                self.name, source, run_id, tags, description=description, model_id=model_id
            )
        return Version.of(created)

    def _wait_for_turn(self, version: Version) -> None:
        started = time.monotonic()
        while any(
            other.number < version.number
            and other.tags.get("status") == "pending"
            and version.created - other.created + time.monotonic() - started < _TURN_SECONDS
            for other in self.versions()
        ):
            time.sleep(1)


def registered_runs(store: Store) -> dict[str, str]:
    """The URI of a version for each run that has one. An alias always stands for a version.

    A run is there under its id in run.json too, since its folder may have lost MLflow's.
    """
    if not store.exists:
        return {}
    with store.client("cannot list the registered models") as client:
        versions = list(every(partial(client.search_model_versions, max_results=1000)))
    found = {}
    for version in versions:
        with suppress(NotFoundError), store.client() as client:
            if run_id := run_of_version(store, version):
                found[run_id] = uri = f"models:/{version.name}/{version.version}"
                found[client.get_run(run_id).data.tags.get("meshrun_id", run_id)] = uri
    return found


@contextmanager
def _ignoring(code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


def _to_tag(decision: Mapping[str, Any]) -> str:
    reason = re.sub(r"(?s)(?<=^.{600}).+", "…", decision["reason"])  # a tag's length is limited
    return json.dumps({"version": _FORMAT, **decision, "reason": reason}, ensure_ascii=False)


def _from_tag(text: str | None) -> dict[str, Any] | None:
    """Users can edit tags, so a tag that is not in our format is ignored."""
    try:
        decision = json.loads(text or "")
        newer = decision["version"] > _FORMAT
    except (ValueError, TypeError, KeyError):
        return None
    if newer:
        raise InputError("a newer meshrun has retrained this experiment. Upgrade meshrun.")
    return dict(decision)
