"""Find the run to resume, and check that it is still the same experiment."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from meshrun.config.experiment import AUTO, DEFAULT_BATCH_SIZE, Experiment
from meshrun.errors import InputError
from meshrun.formats.dotted import dotted
from meshrun.formats.events import Trained
from meshrun.formats.record import Record
from meshrun.formats.run_folder import RunFolder
from meshrun.planning.job import Job
from meshrun.progress import log
from meshrun.runs.finding import run_folders, with_records

# These may change on resuming: they say where and how a run computes, and not what.
MAY_CHANGE = {
    *("engine", "python", "accelerator", "devices", "processes", "launcher", "slurm"),
    *("mesh", "batch_axes", "sharding", "rewrites", "matmul_precision", "log_every", "log_devices"),
    *("checkpoint_every", "stop_at_step", "restarts", "stall_seconds", "profile"),
    *("remat", "device_memory"),
}
_TUNED = ("engine", "devices", "mesh", "batch_axes", "sharding", "rewrites")
_RENEWED = ("experiment", "asked", "hardware", "platform", "packages")  # in run.json, on resuming
_OPEN_ENDED = ("constant", "exponential")  # schedules that do not depend on a run's length


def unfinished_run(job: Job, tags: Mapping[str, str] = {}) -> Path | None:
    """The folder of the experiment's newest unfinished run that has these tags."""
    for folder, record in reversed(with_records(run_folders(job.workspace))):
        ours = record.experiment_name == job.name and tags.items() <= record.tags.items()
        if ours and _stands_alone(record) and record.asked and not is_finished(folder):
            return folder.path
    return None


def _stands_alone(record: Record) -> bool:
    return not record.parent and "kind" not in record.tags


def is_finished(folder: RunFolder, config: Experiment | None = None) -> bool:
    """Whether `config` leaves nothing to do; by default, the run's own without `stop_at_step`."""
    if not (folder.result.exists() and (trained := folder.events.last(Trained))):
        return False
    record = folder.read_record()
    wanted, stop = config or record.settings, config.stop_at_step if config else None
    settings = replace(record.settings, epochs=wanted.epochs, steps=wanted.steps, stop_at_step=stop)
    last_step = settings.last_step(record.trained_on.splits["train"])
    return trained.stopped_early or trained.steps == last_step


def resumed(job: Job, out: Path | str | None = None) -> Job:
    """`job`, set up to resume the run in `out`, or else with its newest unfinished one."""
    if not (path := Path(out).absolute() if out else unfinished_run(job)):
        raise InputError(
            f"--resume: {job.name} has no unfinished run in this workspace. Name its folder with "
            "--out, or start a new run without --resume."
        )
    record = RunFolder(path).read_record()
    if not _stands_alone(record):
        raise InputError(
            f"--resume: {path} belongs to a comparison or a retraining. Start that anew. "
            f"If it is a sweep's, go on with `meshrun sweep {record.experiment_name} --resume`."
        )
    if not record.asked:
        raise InputError(f"--resume: {path} was made by a meshrun that had no checkpoints.")
    had, asked = record.experiment, record.asked
    if record.experiment_name != job.name:
        raise refusal(path, [f"experiment: was {record.experiment_name}, is {job.name}"])
    now, pins = job.config.model_dump(mode="json"), {"batch_size": had["batch_size"]}
    if now["schedule"] in (asked["schedule"], had["schedule"]):
        now["schedule"] = pins["schedule"] = had["schedule"]
    if "init_from" in had and now.get("init_from") == asked.get("init_from"):
        now["init_from"] = had["init_from"]  # which is what `latest`, say, stood for then
    if record.text:  # whose record has these at their defaults too
        now |= {key: had[key] for key in ("objective", "context") if now.get(key) == asked.get(key)}
    share = now["batch_size_per_device"]
    if share and share in (asked["batch_size_per_device"], had["batch_size_per_device"]):
        now["batch_size"] = had["batch_size"]
    elif share:
        raise refusal(path, [f"the batch: was {had['batch_size']} in all, is {share} a device"])
    now["batch_size"] = now["batch_size"] or DEFAULT_BATCH_SIZE
    free = MAY_CHANGE | {"batch_size_per_device"}
    free |= {"epochs", "steps"} if had["schedule"]["name"] in _OPEN_ENDED else set()
    # A key that the record lacks is no change while it has its default.
    compared = (had.keys() | job.config.model_dump(exclude_defaults=True).keys()) - free
    flat = (dict(dotted({k: v for k, v in each.items() if k in compared})) for each in (had, now))
    if changes := changes_between(*flat):
        raise refusal(path, changes)
    same_request = (now[key] == asked[key] for key in ("accelerator", *_TUNED))
    if job.config.engine == AUTO and all(same_request):
        pins |= {key: had[key] for key in _TUNED}  # keep its first choice, despite later tuning
    pinned = job.varied(pins).config.model_copy(update={"batch_size_per_device": None})
    return replace(job, config=pinned, resumes=path, asked=job.asked or job.config)


def continued(folder: RunFolder, new: Record) -> Record:
    """The run's record, updated from `new` for resuming. Its data and code must be the same."""
    old = folder.read_record()
    if changes := changes_between(_inputs(old), _inputs(new)):
        raise refusal(folder.path, changes)
    asked, share = (new.asked or {})["batch_size_per_device"], new.settings.batch_size_per_device
    if asked and old.settings.batch_size_per_device != share:
        text = "The run keeps its global batch of %d, so batch_size_per_device is %d here, not %d."
        log.warning(text, new.settings.batch_size, share, asked)
    renewed = {key: getattr(new, key) for key in _RENEWED}
    return replace(old, **renewed, began=old.beginning, tags=old.tags | new.tags)


def _inputs(record: Record) -> dict[str, str]:
    return {
        "the data's fingerprint": record.trained_on.fingerprint[:16],
        "the pretrained weights": (record.pretrained_sha256 or "none")[:16],
        **{f"the file {name}": digest[:16] for name, digest in record.code.items()},
    }


def changes_between(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{key}: was {before.get(key, 'absent')}, is {now.get(key, 'absent')}"
        for key in sorted({*before, *now})
        if before.get(key) != now.get(key)
    ]


def refusal(path: Path, changes: list[str]) -> InputError:
    listing = "".join(f"\n  {change}" for change in changes)
    return InputError(
        f"cannot resume {path}, since this has changed:{listing}\n"
        "Put it back, with the --set options that the run had, or start a new run."
    )
