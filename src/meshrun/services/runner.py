"""The process that serves the deployments: `python -m meshrun.services.runner READY_FILE`."""

import asyncio
import sys
from pathlib import Path

from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner

from meshrun.config.workspace import Workspace
from meshrun.services.deployments import read_deployments


async def serve(ready: Path) -> None:
    # One run at a time: two would share the devices, and neither's throughput would mean anything.
    runner = Runner("meshrun", query_seconds=2, limit=1)
    for each in read_deployments(Workspace.find()):
        deployment = RunnerDeployment.from_entrypoint(
            each.entrypoint,
            each.name,
            description=each.description,
            parameters=each.parameters,
            tags=each.tags,
            schedules=each.schedules,
        )
        await runner.aadd_deployment(deployment)
    ready.touch()
    await runner.start()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1])))
