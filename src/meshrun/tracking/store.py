"""Which MLflow store a workspace uses, and where its runs can be seen."""

import json
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote, unquote

from filelock import FileLock

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, MeshrunError
from meshrun.files import write_json
from meshrun.privacy import redact
from meshrun.progress import log
from meshrun.tracking import timeouts
from meshrun.tracking.failures import (
    DamagedStoreError,
    Failure,
    NotFoundError,
    OutageError,
    StoreError,
)
from meshrun.tracking.integrity import is_corruption, is_damaged
from meshrun.tracking.relocation import relocate

if TYPE_CHECKING:
    from mlflow import MlflowClient

T = TypeVar("T")
DEFAULT_PORT = 5000
_PATIENCE_SECONDS = 1800
_EXTRAS = {"boto3": "s3", "botocore": "s3", "google": "gs"}  # by the module that each brings


def _configure() -> None:
    """Before MLflow is imported. It would wait four minutes for a dead server; callers retry."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    timeouts.configure()
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def patiently(action: Callable[[], T]) -> T:
    """Repeat `action` through an outage, where giving up would waste a training run."""
    deadline, warned = time.monotonic() + _PATIENCE_SECONDS, False
    while True:
        try:
            return action()
        except OutageError as error:
            if time.monotonic() > deadline:
                raise
            if not warned:
                log.warning("Waiting up to %d minutes: %s", _PATIENCE_SECONDS // 60, error)
            warned = True
            time.sleep(5)


class Store:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._client: MlflowClient | None = None
        self._configured = os.environ.get("MLFLOW_TRACKING_URI")
        database = quote(str(workspace.home / "mlflow.db"))
        self.uri = self._configured or f"sqlite:///{database}"
        if not self.is_server and ("://" not in self.uri or self.uri.startswith("file:")):
            raise InputError(
                f"MLFLOW_TRACKING_URI is {self.name!r}, which is neither a server nor a database. "
                "Use http://HOST:PORT or sqlite:///FILE, or unset it."
            )

    @property
    def name(self) -> str:
        """Safe to show and to store, and the same after the workspace has moved."""
        return redact(self._configured or "mlflow.db")

    @property
    def exists(self) -> bool:
        """Whether there is a store to ask. Connecting would create the workspace's own."""
        return bool(self._configured) or (self.workspace.home / "mlflow.db").exists()

    @property
    def is_server(self) -> bool:
        return is_server(self.uri)

    @property
    def artifact_root(self) -> str | None:
        """A server decides for itself. MLflow's own default is relative to the current folder."""
        return None if self.is_server else (self.workspace.home / "mlartifacts").as_uri()

    @property
    def _database(self) -> Path | None:
        """The file, if the store is in SQLite."""
        scheme, _, path = self.uri.partition(":///")
        return Path(unquote(path.partition("?")[0])).absolute() if scheme == "sqlite" else None

    def check(self, *, thorough: bool = True) -> None:
        """Raise if the store is a damaged file. Otherwise only a query that meets damage does."""
        if self._database and is_damaged(self._database, thorough=thorough):
            raise self._damaged()

    def _damaged(self) -> DamagedStoreError:
        file = str(self._database)
        return DamagedStoreError(
            f"MLflow's database {file} is damaged. Stop `meshrun up` or the worker. Then put back "
            "a backup, or rebuild it from the run folders:\n"
            f"  {shlex.join(['mv', file, f'{file}.damaged'])} && meshrun sync\n"
            "That brings back their runs, metrics and models, under new run ids. It cannot bring "
            "back the registry (versions, champions and rollbacks), notes and tags that were added "
            "in MLflow, or runs whose folders are gone."
        )

    def connect(self) -> "MlflowClient":
        """The first call that succeeds opens the store; later ones share its client."""
        if self._client is None:
            with self._explaining("cannot be opened"):
                self._client = self._open()
        return self._client

    def _open(self) -> "MlflowClient":
        _configure()
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        own = None if self._configured else self._database
        # The first use of a database creates its tables, and two at once collide.
        with FileLock(self.workspace.state("mlflow.lock")):
            self.check(thorough=False)
            # SQLite would take a file that was cut to nothing for a new database.
            was_used = (self.workspace.home / "mlartifacts").exists()
            if own and was_used and own.exists() and not own.stat().st_size:
                raise self._damaged()
            client = MlflowClient(self.uri, registry_uri=self.uri)
            if own:
                relocate(own, str(self.artifact_root))
            return client

    @contextmanager
    def client(self, doing: str = "failed") -> Iterator["MlflowClient"]:
        """MLflow's errors in the block become those of failures.py."""
        with self._explaining(doing):
            yield self.connect()

    @contextmanager
    def _explaining(self, doing: str, otherwise: type[MeshrunError] = StoreError) -> Iterator[None]:
        """`otherwise` is for an error that has neither a status nor a known cause."""
        try:
            yield
        except MeshrunError:
            raise
        except Exception as error:
            failure = Failure(error)
            if self._database and any(map(is_corruption, failure.causes)):
                raise self._damaged() from None
            if not (failure.is_absence or failure.is_outage):
                self.check()  # damage can pass for nearly any error
            if isinstance(error, ImportError) and error.name:
                extra = _EXTRAS.get(error.name.partition(".")[0])
                remedy = f"Install it, or meshrun's extra `{extra}`." if extra else "Install it."
                message = f"MLflow at {self.name} needs the module {error.name} here. {remedy}"
                raise StoreError(message) from None
            if not failure.is_the_stores:
                raise
            text = " ".join(redact(str(error)).split())
            if len(text) > 500:  # the cause is often at its end
                text = f"{text[:300]} … {text[-200:]}"
            raise self._error_for(failure, doing, text, otherwise) from None

    def _error_for(
        self, failure: Failure, doing: str, text: str, otherwise: type[MeshrunError]
    ) -> MeshrunError:
        status = f", with status {failure.status}" if failure.status else ""
        message = f"MLflow at {self.name} {doing}{status}: {text}"
        if failure.is_absence:
            return NotFoundError(f"MLflow at {self.name} {doing}: {text}")
        if failure.is_outage:
            return OutageError(message)
        if failure.in_bucket:
            return StoreError(f"{message}\nCheck the address and the credentials of its bucket.")
        if failure.is_unauthorized:
            return StoreError(
                f"MLflow at {self.name} refused{status}: {text}\nSet MLFLOW_TRACKING_USERNAME and "
                "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, for a user who may edit."
            )
        if failure.status == 413:
            return StoreError(f"{message}\nRaise the limit on a request's size in its proxy.")
        return StoreError(message) if failure.status else otherwise(message)

    def asked_for(self, uri: str) -> AbstractContextManager["MlflowClient"]:
        """A client, to look `uri` up with."""
        if not self.exists:
            raise InputError(
                f"there is no mlflow.db here to look {redact(uri)} up in. "
                "Set MLFLOW_TRACKING_URI to the server or database that has it."
            )
        return self.client(f"cannot give {redact(uri)}")

    def download(self, uri: str, folder: Path) -> Path:
        """A run's artifact, or a model."""
        doing = f"cannot give {redact(uri)}"
        with self.asked_for(uri) as client:
            folder.mkdir(exist_ok=True)
            from meshrun.tracking.artifacts import find

            if not (found := find(client, uri)):
                raise NotFoundError(f"MLflow at {self.name} {doing}: it has no such files.")
        # MLflow drops the cause when a part of a file fails to come from the server's bucket.
        otherwise = OutageError if self.is_server else StoreError
        with self._explaining(doing, otherwise), timeouts.transferring(found.size):
            return Path(found.repository.download_artifacts(found.path, str(folder)))

    def remember_ui(self, url: str) -> None:
        write_json(self.workspace.state("mlflow-ui.json"), {"version": 1, "url": url})

    @property
    def ui(self) -> str:
        """The server's address, or where `meshrun up` last showed this store."""
        if self.is_server:
            return self.name.rstrip("/")
        with suppress(FileNotFoundError):
            note = self.workspace.state("mlflow-ui.json")
            with suppress(ValueError, TypeError, KeyError):
                return str(json.loads(note.read_bytes())["url"])
            note.unlink()
            log.warning("%s was damaged. Until `meshrun up`, links use the default port.", note)
        return f"http://127.0.0.1:{DEFAULT_PORT}"
