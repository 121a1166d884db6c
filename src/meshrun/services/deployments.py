"""The deployments that prefect.yaml lists."""

from typing import Any

from pydantic import ConfigDict

from meshrun.config import yaml_text
from meshrun.config.params import blame
from meshrun.config.section import Section, validate
from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, unknown

_FILE = "prefect.yaml"


class Deployment(Section):
    """The keys that meshrun reads. The others are for `prefect deploy`."""

    model_config = ConfigDict(extra="ignore")

    name: str
    entrypoint: str
    flow_name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    tags: list[str] | None = None
    schedules: list[dict[str, Any]] | None = None

    @property
    def flow(self) -> str:
        """Prefect names a flow after its function; `flow_name` is for one that has another name."""
        return self.flow_name or self.entrypoint.rpartition(":")[2].replace("_", "-")

    @property
    def full_name(self) -> str:
        return f"{self.flow}/{self.name}"


def read_deployments(workspace: Workspace) -> list[Deployment]:
    document = yaml_text.read(workspace.root / _FILE)
    with blame(_FILE):
        entries = document.get("deployments") if isinstance(document, dict) else None
        if not isinstance(entries, list) or not entries:
            raise InputError("should have a list under the key deployments.")
        return [validate(Deployment, e, f"deployments.{i}") for i, e in enumerate(entries)]


def find_deployment(workspace: Workspace, name: str) -> Deployment:
    """By `flow/deployment`, or by the flow alone."""
    deployments = read_deployments(workspace)
    for deployment in deployments:
        if name in (deployment.flow, deployment.full_name):
            return deployment
    raise InputError(
        f"{_FILE}: {unknown('flow', name, {deployment.flow for deployment in deployments})} "
        "Any experiment runs with `meshrun run train --param experiment=NAME`."
    )


def has_flow(workspace: Workspace, name: str) -> bool:
    listed = read_deployments(workspace) if (workspace.root / _FILE).exists() else []
    return any(deployment.flow == name for deployment in listed)
