"""The most memory that a device will hold, and how much it has. docs/guides/memory.md explains."""

import math
import resource
from collections.abc import Iterable
from typing import NamedTuple

from meshrun.engines import ENGINES
from meshrun.hardware.machine import Hardware
from meshrun.models.footprint import Footprint
from meshrun.models.freezing import adapter_paths
from meshrun.models.interface import LOGITS_AT_ONCE
from meshrun.models.logits import count_parts
from meshrun.planning.job import Job
from meshrun.progress import size
from meshrun.sharding.plan import GATHERED_AT_ONCE, PlacedVariable, Plan, axes_of

_ASSUMED_BYTES = 16 * 2**30  # a TPU v5e's, or a T4's
_ON_AN_ACCELERATOR = 500 << 20  # its driver's context, kernels and workspaces
_OF_THE_LARGEST, _OF_LOGITS = 6, 3  # temporary copies
_SPLIT_BY_TENSOR = 0.7  # of a block's activations: those between its two products


class Room(NamedTuple):
    bytes: int  # of one device
    words: str
    is_known: bool = True


def room(job: Job, hardware: Hardware, plan: Plan, given: int | None = None) -> Room:
    if given := given or job.config.device_bytes:
        return Room(given, f"a device has {size(given)}")
    known = [d.memory_bytes for d in hardware.of_kind(plan.accelerator) if d.memory_bytes]
    if not known or job.config.launcher == "slurm":  # whose nodes are unknown
        words = f"a device is taken to have {size(_ASSUMED_BYTES)} (device_memory sets that)"
        return Room(_ASSUMED_BYTES, words, is_known=False)
    if plan.accelerator != "cpu":
        least = min(known[: plan.devices])
        return Room(least, f"a device has {size(least)}")
    in_a_process = plan.devices // plan.processes
    holders = [
        (
            "this machine has",
            known[0],
            in_a_process if job.config.launcher == "join" else plan.devices,
        )
    ]
    for limit, _ in map(resource.getrlimit, (resource.RLIMIT_DATA, resource.RLIMIT_AS)):
        if limit != resource.RLIM_INFINITY:
            holders.append(("a process is limited to", limit, in_a_process))
    holder, total, count = min(holders, key=lambda each: each[1] / each[2])
    shared = f", or {size(total // count)} for each of {count} virtual devices" * (count > 1)
    return Room(total // count, f"{holder} {size(total)}{shared}")


def _bytes(variables: Iterable[PlacedVariable], *, whole: bool = False) -> int:
    return sum(math.prod(v.shape if whole else v.shard_shape) * v.itemsize for v in variables)


def parts(job: Job, plan: Plan, model: Footprint) -> dict[str, int]:
    """Bytes on a device, when it holds the most."""
    costs, on_cpu = ENGINES[job.config.engine].memory, plan.accelerator == "cpu"
    weights, gradients = _bytes(plan.variables), _bytes(v for v in plan.variables if v.trainable)
    gathered, unreduced = _whole_at_once(plan, model)
    paths = {variable.path for variable in plan.variables}
    adapted = [v for v in plan.variables if adapter_paths(v.path)[0] in paths]
    # A step holds each of those again with its adapter merged, and one's gradient at a time.
    gathered += _bytes(adapted)
    unreduced += max((_bytes([variable], whole=True) for variable in adapted), default=0)
    by_length = job.text and len(job.text.task.lengths) > 1 and job.config.rewrites and on_cpu
    has_sums = bool(plan.accumulate > 1 or by_length)
    runtime = costs.runtime + costs.an_operation * model.operations
    return {
        "weights": costs.states * weights + gathered,
        "optimizer": costs.states * (plan.bytes_per_device - weights),
        "gradients": (1 + has_sums) * gradients + unreduced,
        "activations": _activations(job, plan, model),
        "runtime": runtime * plan.processes // plan.devices if on_cpu else _ON_AN_ACCELERATOR,
    }


def _whole_at_once(plan: Plan, model: Footprint) -> tuple[int, int]:
    """Of the weights that are split as under fsdp, and of their gradients."""
    split = [
        variable
        for variable in plan.variables
        if not variable.replicated
        and any(axis in plan.batch_axes for entry in variable.spec for axis in axes_of(entry))
    ]
    whole = _bytes(split, whole=True)
    if whole > GATHERED_AT_ONCE:
        whole = min(whole, max(model.weights_of_a_block, model.weights_of_head))
    return whole, whole * any(variable.trainable for variable in split)


def _activations(job: Job, plan: Plan, model: Footprint) -> int:
    config, costs = job.config, ENGINES[job.config.engine].memory
    rows, share = plan.batch_at_once // plan.ways(plan.batch_axes), _share_of_context(job)
    is_masked = job.text and not job.text.task.packing
    is_fused = plan.accelerator == "gpu" and config.precision != "float32" and not is_masked
    scores = 0 if is_fused and costs.fuses_attention else costs.scores
    kept = model.saved + scores * share * model.attention
    if config.remat:
        least = kept * costs.unfreed * (plan.accelerator == "cpu")
        block = model.saved_in_a_block + scores * share * model.attention_in_a_block
        kept = max(least, model.between_blocks + block)
    kept += _OF_THE_LARGEST * max(model.largest, share * model.attention_in_a_block * bool(scores))
    kept *= 0.6 if config.precision == "bfloat16" else 1  # normalising and sums stay in float32
    kept *= share * (1 - _SPLIT_BY_TENSOR + _SPLIT_BY_TENSOR / _ways_by_tensor(plan))
    logits, context = round(rows * share * model.logits), job.profile.input_shape[0]
    count = count_parts(logits // 4, LOGITS_AT_ONCE[plan.accelerator], context)
    if model.weights_of_head and count > 1:  # each part has a gradient of the head
        logits = logits // count + model.weights_of_head // _OF_LOGITS
    return round(rows * (kept + math.prod(job.profile.input_shape)) + _OF_LOGITS * logits)


def _share_of_context(job: Job) -> float:
    """Padded rows are cut to the first length that holds the longest text."""
    if not (job.text and job.config.rewrites):
        return 1
    task = job.text.task
    lengths = job.text.tokens.rows("train", task.context).lengths
    longest = task.context if lengths is None else min(task.context, lengths.max(initial=0))
    return min(length for length in task.lengths if length >= longest) / task.context


def _ways_by_tensor(plan: Plan) -> int:
    """Into how many parts most of the weights are split, along axes that leave the batch whole."""
    split = [
        variable
        for variable in plan.variables
        if any(set(axes_of(entry)) - set(plan.batch_axes) for entry in variable.spec)
    ]
    is_most = _bytes(split, whole=True) > _bytes(plan.variables, whole=True) / 2
    return plan.devices // plan.ways(plan.batch_axes) if is_most else 1
