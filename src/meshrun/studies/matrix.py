"""The cells that `meshrun verify` runs: engines, by device and process counts, by plans."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshrun.config.experiment import MAX_DEVICES, MAX_PROCESSES
from meshrun.config.optimizer import Optimizer
from meshrun.config.params import blame
from meshrun.engines import ENGINES
from meshrun.errors import InputError, unknown
from meshrun.hardware.machine import Hardware
from meshrun.models.code import is_own
from meshrun.planning.job import Job
from meshrun.planning.layouts import DATA_PARALLEL, as_the_workers_see, pinned_down
from meshrun.planning.plans import PlannedJob, plan_job
from meshrun.planning.shapes import shapes
from meshrun.sharding.plan import Plan

STEPS = 20
DEVICES = (1, 2, 4, 8)
TENSOR_PARALLEL = "tensor-parallel"  # the variant of that name in params.yaml
PLANS = ("data", "2d", "fsdp", TENSOR_PARALLEL, "accumulate", "own")


@dataclass(frozen=True)
class Cell:
    name: str
    settings: dict[str, Any]
    job: Job
    planned: PlannedJob | None
    obstacle: str | None = None  # why it has no plan
    repeats: str | None = None  # the cell whose weights it must have, bit for bit

    @property
    def plan(self) -> Plan | None:
        return self.planned.plan if self.planned else None


def forced(job: Job, hardware: Hardware) -> dict[str, Any]:
    """The settings that override the experiment in every cell. Adam would magnify rounding."""
    batch_size = pinned_down(job, hardware)["batch_size"]
    steps = min(STEPS, ("stop_at_step" in job.overrides and job.config.stop_at_step) or STEPS)
    an_epoch = (job.profile.examples or 0) * job.config.repeat // batch_size
    return {
        "optimizer": _optimizer(job.config.optimizer),
        "schedule": {"name": "constant"},
        "precision": "float32",
        "matmul_precision": "highest",
        "profile": False,
        "batch_size": batch_size,
        "epochs": math.ceil(steps / max(1, an_epoch)),
        "stop_at_step": steps,
        **({"validate_every": None} if job.config.validate_every else {}),
        "early_stopping": None,
        "keep": "last",
        "processes": 1,
        "launcher": "local",
    }


def _optimizer(own: Optimizer) -> dict[str, Any]:
    """Clipping, the choice of what decays, the factors and Muon's matrices stay as they are."""
    keys = own.model_dump()
    kept = ["clip_norm", "decay", "learning_rate_factors", *["weight_decay"] * ("decay" in keys)]
    if own.name == "muon":  # with so large an epsilon, its AdamW is SGD with momentum
        return keys | {"learning_rate": 0.001, "epsilon": 0.1}
    sgd = {"name": "sgd", "learning_rate": 0.01, "momentum": 0.9}
    return sgd | {key: keys[key] for key in kept if key in keys}


@dataclass(frozen=True)
class Choice:
    """The part of the matrix that was asked for. An empty sequence means all."""

    engines: Sequence[str] = ()
    devices: Sequence[int] = ()
    plans: Sequence[str] = ()
    processes: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not all(type(count) is int and 1 <= count <= MAX_PROCESSES for count in self.processes):
            raise InputError(f"--processes: should be whole numbers from 1 to {MAX_PROCESSES}.")
        for kind, chosen, known in [("engine", self.engines, ENGINES), ("plan", self.plans, PLANS)]:
            for name in chosen:
                if name not in known:
                    raise InputError(f"--{kind}s: {unknown(kind, name, known)}")
        if not all(type(count) is int and 1 <= count <= MAX_DEVICES for count in self.devices):
            raise InputError(
                f"--devices: should be whole numbers from 1 to {MAX_DEVICES}, such as 1,4."
            )


def cells(job: Job, hardware: Hardware, choice: Choice) -> list[Cell]:
    """The reference comes first. An engine that was asked for by name must be installed."""
    found: list[Cell] = []
    engines = dict.fromkeys(choice.engines or ENGINES)
    for engine in sorted(engines, key=lambda name: name != job.config.engine):
        on_it = job.varied({"engine": engine})
        try:
            seen = as_the_workers_see(on_it, hardware)
            with on_it.blame():
                seen.choose(engine, job.config.accelerator)
        except InputError as error:
            if choice.engines:
                raise
            found.append(Cell(engine, {"engine": engine}, on_it, None, job.without_origin(error)))
        else:
            found += _of_engine(on_it, seen, choice) if 1 in (choice.processes or [1]) else []
            found += _across_processes(on_it, seen, choice)
    if not (first := next((cell for cell in found if cell.plan), None)):
        reasons = "".join(dict.fromkeys(f"\n  {cell.obstacle}" for cell in found))
        raise InputError(
            f"none of that can run:{reasons or ' on one device, the only plan is data.'}"
        )
    # On one device and without rewrites, so that the others check those too.
    on_it = job.varied({"engine": first.job.config.engine})
    plain = _cell(on_it, as_the_workers_see(on_it, hardware), 1, "data", rewrites=False)
    if plain.obstacle:
        raise InputError(f"the reference, {plain.name}, cannot run: {plain.obstacle}")
    return [replace(plain, name=plain.name.removesuffix("data") + "reference"), *found]


def _of_engine(job: Job, hardware: Hardware, choice: Choice) -> list[Cell]:
    devices, plans = choice.devices, choice.plans
    # Plans that the engine does not have are left out, unless they were asked for by name.
    has = plans or _plans_of(job)
    made = [
        _cell(job, hardware, count, plan)
        for count in dict.fromkeys(devices or DEVICES)
        for plan in dict.fromkeys(has)
        if plan in ("data", "accumulate") or (plan != "own" and count > 1)
    ]
    if "own" in has:
        own = _cell(job, hardware, job.config.devices, "own")
        chosen = bool(plans) or not devices or own.settings["devices"] in devices
        if chosen and not any(cell.plan and cell.plan == own.plan for cell in made):
            made.append(own)
    on_cpu = [cell for cell in made if cell.plan and cell.plan.accelerator == "cpu"]
    return made + [replace(c, name=f"{c.name}, again", repeats=c.name) for c in on_cpu[-1:]]


def _plans_of(job: Job) -> list[str]:
    engine, sharding = ENGINES[job.config.engine], job.config.sharding
    any_rules = engine.shards_weights and not engine.only_fsdp
    own = sharding in ([], "auto") or any_rules or (sharding == "fsdp" and engine.shards_weights)
    able = {"data": True, "2d": any_rules, "fsdp": engine.shards_weights, "own": own}
    is_gpt = job.config.model["name"] == "gpt"
    able[TENSOR_PARALLEL] = any_rules and is_gpt and TENSOR_PARALLEL in job.params.variants
    # Other models may have BatchNorm, which it changes.
    able["accumulate"] = bool(job.text) and not is_own(job.config.model["name"])
    return [plan for plan in PLANS if able[plan]]


def _across_processes(job: Job, hardware: Hardware, choice: Choice) -> list[Cell]:
    """By default two processes on the fewest devices, if the engine can run that."""
    devices, plans, counts = choice.devices, choice.plans, choice.processes
    made, shown = [], [plan for plan in plans or _plans_of(job) if plan != "own"]
    for count in dict.fromkeys(counts or [2]):
        fitting = [n for n in devices or DEVICES if n % count == 0] or [count] * bool(counts)
        for total in dict.fromkeys(fitting if devices else fitting[:1]) if count > 1 else ():
            for plan in dict.fromkeys(shown):
                cell = _cell(job, hardware, total, plan, processes=count)
                made.append(replace(cell, name=f"{cell.name}, {count} processes"))
    if counts:
        return made
    return [] if devices or plans else [cell for cell in made if cell.plan]


def _cell(job: Job, hardware: Hardware, count: int | str, plan: str, **more: Any) -> Cell:
    """On the accelerator where the engine can use that many, and else on virtual devices."""
    config = job.config
    layout = {} if plan == "own" else _layout(job, plan, int(count))
    kinds = [hardware.resolve(config.engine, config.accelerator)]
    kinds += ["cpu"] * (config.accelerator == "auto" and kinds != ["cpu"])
    for kind in kinds:
        settings = {"engine": config.engine, "accelerator": kind, "devices": count} | layout | more
        varied, resolved, obstacle = job.varied(settings), None, None
        try:
            resolved = plan_job(varied, hardware)
        except InputError as error:
            obstacle = job.without_origin(error)
        else:
            count = settings["devices"] = resolved.plan.devices
            break
    return Cell(f"{config.engine}, {count} {kind}, {plan}", settings, varied, resolved, obstacle)


def _layout(job: Job, plan: str, count: int) -> dict[str, Any]:
    if plan == "2d":
        return two_dimensions(job, count)
    if plan == TENSOR_PARALLEL:
        with blame():
            named = job.params.variant(plan)
        # Its other keys might change the answer.
        varied = job.varied(named).config.model_dump(mode="json")
        return {key: varied[key] for key in DATA_PARALLEL}
    if plan == "accumulate":
        if not job.text:
            raise InputError("--plans: accumulate is for text. It changes what BatchNorm computes.")
        own = job.config.accumulate
        rows = (job.config.batch_size or 0) // (count * own)
        times = next((n for n in range(2, rows + 1) if rows % n == 0), 2)
        return DATA_PARALLEL | {"accumulate": own * times}
    return DATA_PARALLEL | ({"sharding": "fsdp"} if plan == "fsdp" else {})


def two_dimensions(job: Job, count: int) -> dict[str, Any]:
    """Every kernel that `model` divides is split over it, and the batch over `data`."""
    across = next((n for n in (4, 2) if count % (2 * n) == 0), count)
    rules = [
        {"match": f"^{re.escape(v.path)}$", "spec": [None] * (len(v.shape) - 1) + ["model"]}
        for v in shapes(job).variables
        if len(v.shape) > 1 and v.shape[-1] % across == 0
    ]
    mesh = {"data": count // across, "model": across}
    return {"mesh": mesh, "batch_axes": ["data"], "sharding": rules}
