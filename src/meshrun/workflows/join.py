"""`meshrun join`: one command on each host of a run."""

import os
from pathlib import Path
from typing import Any

from meshrun.config.overrides import Overrides
from meshrun.config.workspace import Workspace
from meshrun.data.sources.source import Profile
from meshrun.errors import InputError
from meshrun.formats.events import Status
from meshrun.formats.host_files import refresh
from meshrun.formats.run_folder import RunFolder
from meshrun.launch import agent
from meshrun.launch.supervisor import own_address
from meshrun.models.code import digests
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import load
from meshrun.planning.plans import plan_job
from meshrun.planning.pretrained import fetch_weights
from meshrun.progress import log
from meshrun.runs import hosts
from meshrun.runs.resuming import is_finished, resumed
from meshrun.versioning.datasets import pinned, prepare
from meshrun.workflows.train import train_job


def join(
    experiment: str,
    out: Path | str,
    host: int,
    overrides: Overrides = None,
    *,
    address: str | None = None,
    workspace: Workspace | None = None,
) -> dict[str, Any] | None:
    """Host 0 starts or resumes the run, and returns its result. The others return None."""
    job = load(experiment, overrides, workspace).varied({"launcher": "join"})
    folder, config = RunFolder(Path(out).absolute()), job.config
    if not 0 <= host < config.processes:
        raise InputError(
            f"--host: should be from 0 to {config.processes - 1}, since processes is "
            f"{config.processes}; got {host}. Set processes to the number of hosts."
        )
    if address:
        os.environ["MESHRUN_ADDRESS"] = address
    address = own_address()
    refresh(folder.path)
    if host == 0:
        return train_job(job, folder.path, resume=folder.record.exists())
    if folder.record.exists():
        if is_finished(folder, config):
            log.info("The run in %s has finished already.", folder.path)
            return None
        if (status := folder.events.last(Status)) and status.status != "RUNNING":
            resumed(job, folder.path)  # raises if host 0 would refuse to resume, and so never start
    job = job.knowing(Profile.of(data := prepare(job.dataset)))
    pretrained = fetch_weights(job, plan_job(job, detect_hardware()).plan)
    with pinned(job.workspace, data) as kept:
        python = config.python_for(config.engine)
        tokens = job.text.tokens if job.text else None
        setup = hosts.host_setup(job.workspace, folder.path, python, kept, pretrained, tokens)
        setup = hosts.with_facts(setup, config.model_dump(mode="json"), digests(job.code()))
        agent.serve(setup, host, address)
    return None
