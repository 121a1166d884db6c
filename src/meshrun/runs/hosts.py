"""Which hosts a run has, and what each needs to know of itself."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from meshrun.config.slurm import Slurm
from meshrun.config.workspace import Workspace
from meshrun.engines import ENGINES, Need
from meshrun.formats.dotted import dotted
from meshrun.formats.host_files import HostFiles
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import Record
from meshrun.formats.tokens import Tokens
from meshrun.launch import agent, slurm
from meshrun.launch.environment import Environment, find_python
from meshrun.launch.supervisor import LOOPBACK, HostSetup, Supervisor, own_address
from meshrun.launch.worker_group import WorkerGroup, waiting_to_join
from meshrun.planning.detection import installed_version

# An earlier job's task may still be ending, and NFS keeps a dead node's locks for about 90 s.
_LOCK_SECONDS = 180


def host_setup(
    workspace: Workspace,
    run: Path,
    python: str | None,
    data: PreparedData,
    pretrained: Path | None,
    tokens: Tokens | None,
) -> HostSetup:
    paths = {
        "run": run,
        "data": data.folder,
        "cache": workspace.state("compiled"),
        "features": workspace.state("features"),
        "pretrained": pretrained,
        "tokens": tokens.folder if tokens else None,
    }
    arguments = {name: str(path) if path else None for name, path in paths.items()}
    return HostSetup(run, workspace.root, find_python(python, workspace.home), arguments, {})


def with_facts(setup: HostSetup, asked: Mapping[str, Any], code: Mapping[str, str]) -> HostSetup:
    """Add what all hosts must agree on. `asked` is the unresolved experiment, whose `python` may
    differ between them."""
    engine = ENGINES[asked["engine"]]
    needs = [engine.needs, *(need for need in engine.drivers.values() if isinstance(need, Need))]
    wanted = {"python", "numpy", "scipy", "keras", *engine.beside, *needs[0].any_of}
    wanted |= {"jaxlib"} if asked["engine"] == "jax" else set()
    if asked["launcher"] != "slurm":  # a login node may have no drivers
        wanted |= {name for need in needs for name in need.any_of}
    versions = Environment.of(setup.python, setup.workspace).versions
    versions = {name: versions[name] for name in wanted & versions.keys()}
    data = PreparedData.open(Path(str(setup.paths["data"])))
    facts = {
        **dict(dotted({key: value for key, value in asked.items() if key != "python"})),
        "the data's fingerprint": data.fingerprint[:16],
        "the pretrained weights": Path(setup.paths["pretrained"] or "none").stem[:16],
        "the tokens": Path(setup.paths["tokens"] or "none").name[:16],
        **{f"the file {name}": digest[:16] for name, digest in code.items()},
        **{f"the version of {name}": version for name, version in versions.items()},
        "the version of meshrun": installed_version("meshrun"),
    }
    return replace(setup, facts=facts)


@contextmanager
def worker_group_of(setup: HostSetup, record: Record) -> Iterator[WorkerGroup]:
    settings, files, wanted = record.settings, HostFiles(setup.run), record.asked or {}
    launcher, processes, stall = settings.launcher, settings.processes, settings.stall_seconds
    on_missing = waiting_to_join()
    with ExitStack() as stack:
        if launcher == "local":
            supervisors = [Supervisor(setup, host, LOOPBACK) for host in range(processes)]
        else:
            setup = with_facts(setup, wanted, record.code)
            supervisors = [Supervisor(setup, 0, own_address())] if launcher == "join" else []
        if launcher == "slurm":
            slurm.check_available()
            where = processes, settings.accelerator, settings.devices
            asked = slurm.parameters(Slurm(**settings.slurm or {}), record.experiment_name, *where)
            task = partial(_slurm_task, setup, wanted, record.code, asked["nodes"])
            job = slurm.SlurmJob(setup.run / "slurm", asked, task, 5 * stall)
            stack.callback(job.close)
            on_missing = job.on_missing
        yield stack.enter_context(
            WorkerGroup(files, processes, stall, supervisors, on_missing, setup.facts).opened()
        )


def _slurm_task(
    setup: HostSetup, asked: Mapping[str, Any], code: Mapping[str, str], nodes: int, host: int
) -> None:
    address = own_address() if nodes > 1 else LOOPBACK
    agent.serve(with_facts(setup, asked, code), host, address, _LOCK_SECONDS)
