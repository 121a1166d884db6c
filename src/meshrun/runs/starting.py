"""Begin or reopen a run: its folder is claimed and its record written."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from meshrun.config.workspace import Workspace
from meshrun.errors import InputError
from meshrun.files import atomic, write_json
from meshrun.formats.events import Status
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import ModuleRecord, Parent, Record
from meshrun.formats.run_folder import RunFolder
from meshrun.models.code import digests
from meshrun.planning.job import Job
from meshrun.planning.modules import description_of, traced_module
from meshrun.planning.plans import PlannedJob
from meshrun.planning.pretrained import fetch_weights
from meshrun.progress import log
from meshrun.runs import origins, recovery, resuming
from meshrun.runs.finding import remember_location
from meshrun.runs.lifecycle import tracked
from meshrun.runs.locking import beginning, check_free, claim, close_if_dead
from meshrun.runs.provenance import describe_run
from meshrun.runs.result import write_result
from meshrun.runs.run import Run
from meshrun.sharding.plan import Plan
from meshrun.sharding.tiles import batch_name
from meshrun.tracking.delivery import Delivery
from meshrun.tracking.store import Store
from meshrun.versioning.datasets import pinned


@contextmanager
def open_run(
    planned: PlannedJob,
    data: PreparedData,
    *,
    out: Path | None = None,
    tags: Mapping[str, str] = {},
    on_tracked: Callable[[str], None] | None = None,
    name: str | None = None,
    parent: Parent | None = None,
) -> Iterator[Run]:
    """A new run, or the one that the job resumes. It ends FINISHED, FAILED or KILLED, as the block
    does. A study gives its runs a `name` and a `parent`."""
    job, _, plan = planned
    store = Store(job.workspace)  # first, to refuse a bad address before anything is written
    for split in (name for name, count in data.manifest["splits"].items() if not count):
        raise InputError(f"data set {job.dataset.name}: its {split} split is empty. Add more.")
    pretrained, code = fetch_weights(job, plan), job.code()
    record = describe_run(planned, data, tags)
    record = replace(record, name=name or record.name, parent=parent, code=digests(code))
    record = origins.with_origin(_with_its_start(record, job, pretrained), job, plan)
    folder = RunFolder(Path(job.resumes or out or job.workspace.runs / record.name).absolute())
    if not job.resumes:
        check_free(folder.path)
    with claim(folder):
        finished = False
        if job.resumes:
            record = resuming.continued(folder, record)
            finished = _reopen(folder, job, record)
        else:
            check_free(folder.path)  # again, now that the folder is locked
        if not finished:
            with beginning(folder):
                if record.origin:
                    origins.write_initial(folder, record.origin, job, plan)
                if job.text and job.text.tokenizer and not job.resumes:
                    job.text.tokenizer.save(folder.tokenizer)
                _write(folder, record, plan, code)
        if not parent:
            remember_location(job.workspace, folder, record.id)
        status = folder.events.last(Status) if finished else None
        ended = bool(status and status.status == "FINISHED")
        with _tracked(Delivery(store, folder), data, on_tracked, pretrained, ended) as run:
            run.resumes, run.finished = bool(job.resumes), finished
            yield run


def _with_its_start(record: Record, job: Job, pretrained: Path | None) -> Record:
    if not (pretrained and traced_module(job)):
        return replace(record, pretrained_sha256=pretrained.stem if pretrained else None)
    facts = description_of(pretrained)
    module = ModuleRecord(
        kind=facts["kind"],
        hub_revision=facts["revision"],
        preprocessing=facts["preprocessing"],
        only_in_pytorch=bool(facts["only_in_pytorch"]),
    )
    return replace(record, pretrained_sha256=facts["pretrained_sha256"], module=module)


def _write(folder: RunFolder, record: Record, plan: Plan, code: Mapping[str, bytes]) -> None:
    from meshrun.reports.plan_picture import draw_plan

    write_json(folder.plan, plan.to_json())
    draw_plan(
        plan, folder.path / "plan.png", batch_name(bool(record.text), record.is_language_model)
    )
    for name, content in code.items():
        with atomic(folder.code / name) as draft:
            draft.write_bytes(content)
    folder.events.path.touch()
    write_json(folder.record, record.to_json())


def _reopen(folder: RunFolder, job: Job, record: Record) -> bool:
    """Returns whether nothing is left to do."""
    close_if_dead(folder)
    if resuming.is_finished(folder, job.config):
        log.info("The run in %s has finished already.", folder.path)
        return True
    if folder.result.exists() and not any(folder.checkpoints.glob("step-*")):
        raise InputError(
            f"{folder.path} has no checkpoints left to train further from. Start a new run from "
            "its model instead, with init_from."
        )
    end = record.settings.last_step(record.trained_on.splits["train"])
    if (saved := recovery.newest_good(folder)) and saved.position.step > end:
        raise InputError(
            f"{folder.path} is at step {saved.position.step:,}, and was asked to end at step "
            f"{end:,}. Raise epochs, steps or stop_at_step."
        )
    return False


@contextmanager
def reopen_run(workspace: Workspace, folder: RunFolder, data: PreparedData) -> Iterator[Run]:
    """Go on with a run that another process began, as DVC's stages do."""
    if folder.read_record().trained_on.fingerprint != data.fingerprint:
        raise InputError(
            f"{folder.path} was trained on other data than {data.folder} now holds. "
            "Run `dvc repro` to train it again."
        )
    with claim(folder), _tracked(Delivery(Store(workspace), folder), data) as run:
        yield run


@contextmanager
def _tracked(
    delivery: Delivery,
    data: PreparedData,
    on_tracked: Callable[[str], None] | None = None,
    pretrained: Path | None = None,
    ended: bool = False,
) -> Iterator[Run]:
    workspace = delivery.store.workspace
    try:
        with (
            tracked(delivery, on_tracked, ended=ended),
            pinned(workspace, data) as kept,
            ExitStack() as stack,
        ):
            run = Run(workspace, delivery.folder, kept, delivery, stack, pretrained)
            yield run
    finally:
        result = write_result(delivery)
    run.summary = result
