"""Which devices hold which part of an array."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise, product

from meshrun.sharding.plan import Layout, Plan, Spec, axes_of

_MOST_ROWS = 20


def holders(layout: Layout, spec: Spec) -> list[list[int]]:
    """For each distinct shard, in the array's order, the devices that have a copy of it."""
    splitting = [axis for entry in spec for axis in axes_of(entry)]
    shards = defaultdict(list)
    for device, place in enumerate(product(*map(range, layout.mesh.values()))):
        position = dict(zip(layout.mesh, place, strict=True))
        shards[tuple(position[axis] for axis in splitting)].append(device)
    return [shards[index] for index in sorted(shards)]


def slices(layout: Layout, spec: Spec, shape: Sequence[int]) -> list[tuple[slice, ...]]:
    """For each device, its part of an array. Dimensions past the end of `spec` are unsplit."""
    cuts = []
    for length, entry in zip(shape, spec, strict=False):
        step = length // layout.ways(entry)
        cuts.append([slice(start, start + step) for start in range(0, length, step)])
    parts = zip(product(*cuts), holders(layout, spec), strict=True)
    held = {device: part for part, devices in parts for device in devices}
    return [held[device] for device in range(layout.devices)]


def label(devices: list[int]) -> str:
    if len(devices) > 2 and devices == list(range(devices[0], devices[-1] + 1)):
        return f"{devices[0]}-{devices[-1]}"
    shown = devices if len(devices) <= 4 else [*devices[:2], "...", devices[-1]]
    return ",".join(map(str, shown))


def batch_name(is_text: bool, is_language_model: bool) -> str:
    if is_language_model:
        return "tokens and targets"
    return f"{'tokens' if is_text else 'images'} and labels"


def sketch(plan: Plan, batch: str = "images and labels") -> str:
    """The plan in text: the batch, each sharded variable, the rest, and the predictions."""
    sharded = [variable for variable in plan.variables if not variable.replicated]
    rows = [(batch, plan.batch_spec)]
    alike = defaultdict(list)  # a model may have hundreds of variables, and few ways to split them
    for variable in sharded:
        axes = tuple(axis for entry in variable.spec for axis in axes_of(entry))
        alike[axes if len(sharded) > _MOST_ROWS else variable.path].append(variable)
    for first, *others in alike.values():
        rows.append((first.path + f" and {len(others)} more" * bool(others), first.spec))
    if len(sharded) < len(plan.variables):
        rows.append(("other weights" if sharded else "weights", []))
    rows.append(("predictions", plan.batch_spec))
    width = max(len(name) for name, _ in rows)
    lines = [f"  {name:<{width}}  {_bar(holders(plan, spec))}" for name, spec in rows]
    return "\n".join(["Each array's shards, and the devices that hold them:", *lines])


def abridged(shards: list[list[int]], most: int) -> list[str]:
    """A label for each shard; or for the first two and the last, if there are too many."""
    labels = [label(devices) for devices in shards]
    return labels if len(labels) <= most else [*labels[:2], f"{len(labels) - 3} more", labels[-1]]


def _bar(shards: list[list[int]]) -> str:
    labels = abridged(shards, 8)
    edges = [round(index * 56 / len(labels)) for index in range(len(labels) + 1)]
    cells = (
        text.center(end - start - 1)
        for text, (start, end) in zip(labels, pairwise(edges), strict=True)
    )
    return f"|{'|'.join(cells)}|"
