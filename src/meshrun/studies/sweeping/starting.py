"""Begin a sweep, or go on with one that was interrupted."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshrun.config import grid
from meshrun.config.overrides import Overrides, as_mapping
from meshrun.config.workspace import Workspace
from meshrun.data.sources.source import Profile
from meshrun.errors import InputError, MeshrunError
from meshrun.formats.dotted import dotted
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import Origin
from meshrun.models.code import digests
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import Job, load
from meshrun.planning.layouts import asked_layouts, pinned_down
from meshrun.progress import log
from meshrun.runs import resuming
from meshrun.runs.origins import origin_of
from meshrun.sharding.mesh import replicas
from meshrun.studies.parent_run import ParentRun
from meshrun.studies.sweeping import space
from meshrun.studies.sweeping.scoring import check_tokenizers, monitoring
from meshrun.studies.sweeping.sweep import Sweep
from meshrun.studies.sweeping.trials import Progress, unfinished
from meshrun.versioning.datasets import prepare

DEFAULT_TRIALS = 10


class NoWinnerError(MeshrunError):
    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return str(self.result["table"])


@contextmanager
def start_sweep(
    experiment: str,
    vary: grid.Vary = None,
    *,
    trials: int | None = None,
    seed: int | None = None,
    prune: bool = True,
    overrides: Overrides = None,
    resume: bool = False,
    workspace: Workspace | None = None,
    tags: Mapping[str, str] = {},
    on_tracked: Callable[[str], None] | None = None,
) -> Iterator[Sweep]:
    """The parent run. At the end of the block, the best trial is scored on the test split.

    It goes on with an unfinished sweep that was asked for the same. With `resume` there must be
    one, and what is not given is taken from the newest.
    """
    if trials is not None and not 1 <= trials <= grid.MOST_RUNS:
        raise InputError(f"--trials: should be from 1 to {grid.MOST_RUNS:,}; got {trials}.")
    axes, given = grid.as_axes(vary), as_mapping(overrides)
    job = load(experiment, given, workspace)
    earlier = unfinished(job.workspace, job.name)
    if resume and not earlier:
        raise InputError(f"--resume: {job.name} has no unfinished sweep in this workspace.")
    if resume and not axes:
        newest = earlier[0][1]
        axes, prune, given = newest.vary, prune and newest.prune, newest.overrides | given
        job, seed = load(experiment, given, workspace), newest.seed if seed is None else seed
    values = space.parse(job, axes)  # a mistake in it should not wait for the data
    (job, in_bits), seed = monitoring(job, values), job.config.seed if seed is None else seed
    hardware, data = detect_hardware(), prepare(job.dataset)
    job = job.knowing(Profile.of(data))
    if in_bits:
        check_tokenizers(job, values)
    layout = asked_layouts(job, hardware, check=False)[0]
    values = space.with_batches_of(values, replicas(job.config, layout) * layout.accumulate)
    request = {"--vary": values, "--seed": seed, "pruning": prune}
    inputs = _inputs(job.varied(pinned_down(job, hardware)), data, request)
    folder, state = _to_go_on_with(earlier, inputs, resume) or (None, None)
    if folder and state:
        log.info("Going on with %s, after %d of its trials.", folder, len(state.trials))
        job.origins.update({name: Origin.from_json(each) for name, each in state.origins.items()})
        state = replace(state, count=trials or state.count)
    else:
        state = Progress(
            experiment=job.name,
            overrides=given,
            vary=axes,
            seed=seed,
            prune=prune,
            count=trials or DEFAULT_TRIALS,
            inputs=inputs,
            origins={},
            trials=[],
            concluded=False,
        )
    for each in [job] * ("init_from" not in axes) + space.extremes(job, values):
        origin_of(each)  # before a trial becomes `latest`

    parent = ParentRun(job, hardware, "sweep", tags, folder)
    search = Sweep(job, hardware, data, parent, state, values, in_bits and data.kind == "text")
    shared = {"dataset": job.dataset.name, "vary": axes, "trials": state.count, "seed": seed}
    with parent.opened(shared, on_tracked), closing(search._worker):
        search._save()
        try:
            yield search
        except BaseException:
            log.info(
                "The same command, or `meshrun sweep %s --resume`, goes on from here.", job.name
            )
            raise
        search._conclude()
        if not parent.result["best"]:
            search._save(concluded=True)
            raise NoWinnerError(parent.result)
    search._save(concluded=True)


def sweep(
    experiment: str,
    vary: grid.Vary = None,
    *,
    trials: int | None = None,
    seed: int | None = None,
    prune: bool = True,
    overrides: Overrides = None,
    resume: bool = False,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """A whole sweep, without Prefect. Returns what `meshrun sweep --json` prints."""
    with start_sweep(
        experiment,
        vary,
        trials=trials,
        seed=seed,
        prune=prune,
        overrides=overrides,
        resume=resume,
        workspace=workspace,
    ) as search:
        for _ in search.remaining():
            search.run()
    return search.result


def _inputs(job: Job, data: PreparedData, request: Mapping[str, Any]) -> dict[str, str]:
    """`job` has the global batch and the schedule as they are on this machine."""
    free = resuming.MAY_CHANGE - {"stop_at_step"}
    keys = job.config.model_dump(mode="json", exclude_defaults=True, exclude=free)
    return {
        **dict(dotted(keys)),
        **{name: grid.format_value(value) for name, value in request.items()},
        "the data's fingerprint": data.fingerprint[:16],
        **{f"the file {name}": digest[:16] for name, digest in digests(job.code()).items()},
    }


def _to_go_on_with(
    earlier: list[tuple[Path, Progress]], inputs: Mapping[str, str], resume: bool
) -> tuple[Path, Progress] | None:
    if found := next((each for each in earlier if each[1].inputs == inputs), None):
        return found
    if resume:
        raise resuming.refusal(
            earlier[0][0], resuming.changes_between(earlier[0][1].inputs, inputs)
        )
    return None
