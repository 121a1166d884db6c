"""Which MLflow store a workspace uses, and where its runs can be seen."""

import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, TransientError
from meshrun.files import write_json
from meshrun.privacy import redact
from meshrun.tracking.relocation import relocate

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT_PORT = 5000


class Store:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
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
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def artifact_root(self) -> str | None:
        """A server decides for itself. MLflow's own default is relative to the current folder."""
        return None if self.is_server else (self._workspace.home / "mlartifacts").as_uri()

    def connect(self) -> "MlflowClient":
        """The first call that succeeds opens the store; later ones share its client."""
        if self._client is None:
            self._client = self._open()
        return self._client

    def _open(self) -> "MlflowClient":
        # MLflow's defaults wait about four minutes for a dead server; delivery retries by itself.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        # The first use of a database creates its tables, and two at once collide.
        with FileLock(self._workspace.state("mlflow.lock")):
            client = MlflowClient(self.uri, registry_uri=self.uri)
            if not self._configured:
                relocate(self._workspace.home / "mlflow.db", str(self.artifact_root))
            return client

    def download(self, uri: str, folder: Path) -> Path:
        """A run's artifact, or a model."""
        if not self._configured and not (self._workspace.home / "mlflow.db").exists():
            raise InputError(
                f"there is no mlflow.db here to look {redact(uri)} up in. "
                "Set MLFLOW_TRACKING_URI to the server or database that has it."
            )
        self.connect()
        from mlflow.artifacts import download_artifacts
        from mlflow.exceptions import MlflowException

        folder.mkdir(exist_ok=True)
        try:
            stores = {"tracking_uri": self.uri, "registry_uri": self.uri}
            return Path(download_artifacts(uri, dst_path=str(folder), **stores))
        except MlflowException as error:
            kind = TransientError if "API request to" in error.message else InputError
            raise kind(
                redact(f"MLflow at {self.name} cannot give {uri}: {error.message}")
            ) from None

    def remember_ui(self, url: str) -> None:
        write_json(self._workspace.state("mlflow-ui.json"), {"version": 1, "url": url})

    @property
    def ui(self) -> str:
        """The server's address, or where `meshrun up` last showed this store."""
        if self.is_server:
            return self.name.rstrip("/")
        try:
            return str(json.loads(self._workspace.state("mlflow-ui.json").read_bytes())["url"])
        except FileNotFoundError:
            return f"http://127.0.0.1:{DEFAULT_PORT}"
