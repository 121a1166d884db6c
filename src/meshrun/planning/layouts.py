"""An experiment's devices, mesh and batch: the part of planning that needs no model."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from meshrun.config.experiment import AUTO, Experiment
from meshrun.engines import ENGINES
from meshrun.errors import InputError
from meshrun.hardware.devices import Device
from meshrun.hardware.machine import KINDS, Hardware
from meshrun.launch import slurm
from meshrun.planning.detection import with_engine_in
from meshrun.planning.job import Job
from meshrun.sharding import mesh, rules
from meshrun.sharding.plan import Layout

DATA_PARALLEL: dict[str, Any] = {"mesh": {"data": -1}, "batch_axes": ["data"], "sharding": []}
_MOST_EXAMPLES_AN_EPOCH = 100_000_000  # their order is held in memory


def as_the_workers_see(job: Job, hardware: Hardware) -> Hardware:
    """`hardware`, with the job's engine as it is in the environment that `python` names."""
    if job.config.python_for(job.config.engine) is None:
        return hardware
    return with_engine_in(hardware, job.config.engine, job.environment())


def best_placed(job: Job, hardware: Hardware) -> dict[str, str]:
    """The engines that can use the best kind of device that any can, each with that kind."""
    kinds, errors = {}, []
    for engine in ENGINES:
        try:
            seen = as_the_workers_see(job.on(engine), hardware)
            with job.blame():
                kinds[engine] = seen.choose(engine, job.config.accelerator)
        except InputError as error:
            errors.append(error)
    if not kinds:
        raise errors[0]
    best = min(kinds.values(), key=KINDS.index)
    return {engine: kind for engine, kind in kinds.items() if kind == best}


def with_an_engine(job: Job, hardware: Hardware) -> Job:
    """Until `engine: auto` has chosen, plan with the first engine that could run `job`."""
    if job.config.engine != AUTO:
        return job
    with suppress(InputError):
        for engine in best_placed(job, hardware):
            with suppress(InputError):
                fitting_layouts(job.on(engine), hardware)
                return job.on(engine)
    return job.on("jax")


def pinned_down(job: Job, hardware: Hardware) -> dict[str, Any]:
    """Overrides that fix the global batch and the schedule as they are on this machine."""
    config = job.config
    if config.batch_size and config.schedule.on(1) == config.schedule.on(2):
        return {"batch_size": config.batch_size, "schedule": config.schedule.on(1).model_dump()}
    layout = asked_layouts(job, hardware, check=False)[0]
    schedule = config.schedule.on(mesh.replicas(config, layout))
    return {"batch_size": layout.batch_size, "schedule": schedule.model_dump()}


def asked_layouts(job: Job, hardware: Hardware, *, check: bool = True) -> list[Layout]:
    """The layouts that `job` asks for. This machine only decides what `auto` stands for."""
    job = with_an_engine(job, hardware)
    config = job.config
    with suppress(InputError):  # the interpreter may exist only on the machine being planned for
        hardware = as_the_workers_see(job, hardware)
    accelerator = hardware.resolve(config.engine, config.accelerator)
    devices = hardware.of_kind(accelerator)
    if config.devices != "auto":
        available = config.devices
    else:
        available = _available(job, devices) if devices else mesh.fixed_devices(config.mesh)
    if config.launcher == "slurm" and config.devices == "auto":
        cores = config.slurm.cpus_per_task if config.slurm and accelerator == "cpu" else None
        available = config.processes * (cores or 1)
    with job.blame():
        layouts = _layouts(job, accelerator, available)
        if check:
            _check_layout(job, layouts[0])
    return layouts


def fitting_layouts(job: Job, hardware: Hardware) -> list[Layout]:
    """The layouts that this machine can train `job` on, the best first."""
    job = with_an_engine(job, hardware)
    config, hardware = job.config, as_the_workers_see(job, hardware)
    if config.launcher == "slurm":
        with job.blame():
            slurm.check_available()
            hardware.choose(config.engine, "cpu")  # a login node shows only that it is installed
        return asked_layouts(job, hardware)
    with job.blame():
        accelerator = hardware.choose(config.engine, config.accelerator)
        devices = hardware.of_kind(accelerator)
        layouts = _layouts(job, accelerator, _available(job, devices))
        _check_layout(job, layouts[0])
        some = accelerator != "cpu" and layouts[0].devices < _available(job, devices)
        if some and not ENGINES[config.engine].leaves_devices_out:
            raise InputError(
                f"devices: {config.engine} takes all {len(devices)} {accelerator.upper()} devices "
                f"or none. Set devices={len(devices)}, or hide some with TPU_VISIBLE_CHIPS."
            )
    return layouts


def _available(job: Job, devices: Sequence[Device]) -> int:
    """Hosts that join are assumed to have the same devices as this one."""
    hosts = job.config.processes if job.config.launcher == "join" else 1
    return hosts * (devices[0].cores or len(devices))


def _layouts(job: Job, accelerator: str, available: int) -> list[Layout]:
    """The mesh's layouts. Raises if the engine cannot run them in the job's processes."""
    config, engine = job.config, ENGINES[job.config.engine]
    if accelerator == "cpu" and engine.spreads_over_cores:
        available = config.processes
    if config.processes == 1:
        return mesh.layouts(config, accelerator, available)
    where = f"processes: {config.engine} runs as one process on a {accelerator.upper()}"
    if why := engine.one_process_on.get(accelerator):
        raise InputError(f"{where}: {why}. Set processes=1, or engine=jax.")
    if accelerator == "tpu" and config.launcher == "local":
        raise InputError(f"{where} host. For a pod, run `meshrun join` on each host.")
    one_each = accelerator == "cpu" and engine.one_cpu_a_process
    found = mesh.layouts(config, accelerator, config.processes if one_each else available)
    if one_each and found[0].devices != config.processes:
        raise InputError(
            f"devices: each process of {config.engine} has one CPU device. "
            f"Set devices={config.processes}, or processes={found[0].devices}."
        )
    if not engine.shards_weights and found[0].ways(config.batch_axes) < found[0].devices:
        raise InputError(f"batch_axes: across processes, {config.engine} needs every axis in it.")
    return found


def _check_layout(job: Job, layout: Layout) -> None:
    """Raise the errors that do not depend on the machine."""
    config = job.config
    if config.sharding != "auto" and rules.splits_weights(config.sharding, layout):
        check_sharding(config, layout)
    if not job.dataset.profile or job.profile.examples is None:
        return
    examples = job.profile.examples * config.repeat
    if layout.batch_size > examples:
        key = "batch_size_per_device" if config.batch_size_per_device else "batch_size"
        raise InputError(
            f"{key}: a batch of {layout.batch_size:,} is larger than the {examples:,} "
            f"training examples of {job.dataset.name}. Lower it."
        )
    if examples > _MOST_EXAMPLES_AN_EPOCH:
        raise InputError(
            f"repeat: it makes an epoch of {examples:,} examples, and the limit is "
            f"{_MOST_EXAMPLES_AN_EPOCH:,}. Lower it, and raise epochs."
        )


def check_sharding(config: Experiment, layout: Layout) -> None:
    engine = ENGINES[config.engine]
    able = [name for name, each in ENGINES.items() if each.shards_weights and not each.only_fsdp]
    remedy = f"Set engine={able[0]}, or replicate the weights with 'sharding=[]'."
    if not engine.shards_weights:
        raise InputError(
            f"sharding: {config.engine} cannot shard weights; {' and '.join(able)} can. {remedy}"
        )
    if engine.only_fsdp and (config.sharding != "fsdp" or layout.mesh["data"] < layout.devices):
        raise InputError(
            f"sharding: {config.engine} shards weights only as sharding=fsdp, with all devices on "
            f"the axis data; {' and '.join(able)} can run this plan. {remedy}"
        )
