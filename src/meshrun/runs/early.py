"""Start a run's worker before the run, so that its imports overlap with planning."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from meshrun.config.experiment import AUTO
from meshrun.hardware.devices import cpu_cores
from meshrun.launch.environment import find_python
from meshrun.launch.kept_worker import KeptWorker
from meshrun.launch.local import WorkerSpec
from meshrun.models.code import is_own
from meshrun.planning.job import Job
from meshrun.sharding.plan import Layout


@contextmanager
def early_worker(job: Job, layout: Layout) -> Iterator[KeptWorker]:
    """If it turns out not to suit the run, another takes its place."""
    config, workspace = job.config, job.workspace
    is_alone = config.launcher == "local" and config.processes == 1
    with workspace.scratch() as scratch, closing(KeptWorker()) as worker:
        if is_alone and config.engine != AUTO and not job.resumes:
            spec = WorkerSpec(
                config.engine,
                layout.accelerator,
                find_python(config.python_for(config.engine), workspace.home),
                workspace.root if is_own(config.model["name"]) else None,
                workspace.root,
                cores=cpu_cores(),
                grace_seconds=0,
                remat=config.remat,
            )
            worker.start_early(spec, Path(scratch))
        yield worker
