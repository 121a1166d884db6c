"""The process that serves the deployments: `python -m meshrun.services.runner READY_FILE [REV]`.

Prefect's own loop gives up after three failed polls, and takes the running flow with it. So this
one polls, and hands Prefect's runner one flow run at a time.
"""

import asyncio
import logging
import signal
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelled

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError
from meshrun.privacy import redact
from meshrun.progress import log
from meshrun.services import schedules
from meshrun.services.deployments import Deployment, read_deployments

_POLL_SECONDS = 2
_FLOW_RETRIES = 9  # of each call to the server, at doubling intervals: about 17 minutes


class Service:
    def __init__(self, workspace: Workspace, revision: str | None) -> None:
        self._workspace, self._revision = workspace, revision
        self._deployments = read_deployments(workspace)
        self._schedules = schedules.retraining_schedules(workspace)
        self._edited = workspace.params.stat().st_mtime_ns
        self._ids: list[UUID] = []

    async def serve(self, ready: Path) -> None:
        trouble = None
        while True:
            try:
                with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
                    if self._schedules_changed() or not self._ids:
                        await self._register()
                        ready.touch()
                    due = await self._due()
            except (httpx.HTTPError, ObjectNotFound) as error:
                if not trouble:
                    log.warning("Waiting for Prefect: %s", redact(repr(error)))
                trouble, due = error, False
                self._ids = []  # the server may come back without them
            else:
                if trouble:
                    log.info("Prefect answers again.")
                trouble = None
            if due:
                await self._run_one()
            await asyncio.sleep(0.2 if due else _POLL_SECONDS)

    def _schedules_changed(self) -> bool:
        before = self._schedules
        try:
            if (edited := self._workspace.params.stat().st_mtime_ns) != self._edited:
                self._edited = edited
                self._schedules = schedules.retraining_schedules(self._workspace)
        except InputError as error:
            log.warning("The schedules stay as they were: %s", error)
        except FileNotFoundError:  # an editor is replacing it
            pass
        return self._schedules != before

    async def _register(self) -> None:
        self._ids = []
        # One run at a time: two would share the devices, and neither's speed would mean anything.
        self._runner = Runner(
            "meshrun", _POLL_SECONDS, prefetch_seconds=0, limit=1, pause_on_shutdown=False
        )
        self._ids = [await self._runner.aadd_deployment(self._made(d)) for d in self._deployments]

    def _made(self, listed: Deployment) -> RunnerDeployment:
        planned: list[Any] = list(listed.schedules or [])
        planned += self._schedules.values() if listed.flow == schedules.FLOW else []
        deployment = RunnerDeployment.from_entrypoint(
            listed.entrypoint,
            listed.name,
            description=listed.description,
            parameters=listed.parameters,
            tags=listed.tags,
            schedules=[schedules.in_prefects_form(each) for each in planned],
        )
        takes_one = "revision" in deployment._parameter_openapi_schema.properties
        if self._revision and takes_one:
            deployment.parameters["revision"] = self._revision
        return deployment

    async def _due(self) -> bool:
        """Whether a run is waiting, once those that a later one makes pointless are cancelled."""
        async with get_client() as client:
            while True:  # the server lists only so many at a time
                due: Any = await client.get_scheduled_flow_runs_for_deployments(
                    self._ids, scheduled_before=datetime.now(UTC)
                )
                if not (missed := schedules.superseded(due)):
                    return bool(due)
                log.info("Skipping %d missed runs, for each schedule's latest.", len(missed))
                skipped: Any = Cancelled(name="Skipped", message="A later run was due as well.")
                for run in missed:
                    await client.set_flow_run_state(run.id, skipped.fresh_copy(), force=True)

    async def _run_one(self) -> None:
        try:
            with temporary_settings(set_defaults={PREFECT_CLIENT_MAX_RETRIES: _FLOW_RETRIES}):
                await self._runner.start(run_once=True)
        except Exception as error:  # mostly an outage, in any of the wrappings that Prefect has
            log.warning("Prefect's runner failed: %s", redact(repr(error)))
            self._ids = []
            await asyncio.sleep(_POLL_SECONDS)
        if self._runner.stopping:  # it has taken a SIGTERM
            sys.exit(0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if __name__ == "__main__":
    log.setLevel(logging.INFO)
    revision = sys.argv[2] if sys.argv[2:] else None
    asyncio.run(Service(Workspace.find(), revision).serve(Path(sys.argv[1])))
