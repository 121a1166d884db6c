"""A report's findings about some runs: pure functions of their digests."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from meshrun.formats.comparable import BITS, LOSS
from meshrun.formats.record import Record
from meshrun.sharding.plan import Plan, format_shape, format_spec
from meshrun.statistics.accuracy import wilson

_MOST_VARIABLES = 8
_DEPEND_ON_DEVICES = ("devices", "mesh.", "batch_size_per_device")


@dataclass(frozen=True)
class Entry:
    name: str
    settings: dict[str, str]  # flat: parameters, data, hardware and versions
    digest: Mapping[str, Any]

    @property
    def figures(self) -> Mapping[str, Any]:
        return dict(self.digest["figures"])

    @cached_property
    def record(self) -> Record:
        return Record.from_json(self.digest["record"])

    @property
    def unit(self) -> str:
        return "tokens" if self.record.text else "images"

    @property
    def speed(self) -> float:
        return float(self.figures[f"{self.unit}_per_second"])

    @property
    def plan(self) -> Plan:
        return Plan.from_json(self.digest["plan"])

    def accuracy(self, split: str) -> tuple[float, float, float]:
        """The value, and the low and high ends of its 95% interval."""
        value = self.figures[f"{split}_accuracy"]
        return value, *wilson(value, self.digest["record"]["data"]["splits"][split])

    def seconds_to(self, target: float) -> tuple[float, int] | None:
        """When a validation first reached `target`, and in which epoch."""
        # An older digest has one validation an epoch, without its number.
        rows = ([*row, number] for number, row in enumerate(self.digest["epochs"], 1))
        return next(((row[0], row[2]) for row in rows if row[1] >= target), None)

    def validations(self, measure: str) -> list[tuple[float, float, int]]:
        """A language model's, as seconds, the loss or the bits a byte, and the step."""
        figures = self.figures
        scale = figures[BITS] / figures[LOSS] if measure == BITS and figures[LOSS] else 1
        return [(row[0], row[3] * scale, row[4]) for row in self.digest["epochs"]]


def time_to_loss(entries: Sequence[Entry], measure: str) -> dict[str, Any]:
    """The lowest figure that all these language models have reached, and when each first did."""
    curves = [entry.validations(measure) for entry in entries]
    target = max(min(row[1] for row in curve) for curve in curves)
    firsts = [next(row for row in curve if row[1] <= target) for curve in curves]
    return {"target": target, "reached": [(seconds, step) for seconds, _, step in firsts]}


def sampled(entries: Sequence[Entry]) -> list[Entry]:
    """The first run on each data set of text."""
    first: dict[object, Entry] = {}
    for entry in (each for each in entries if each.record.text):
        first.setdefault((entry.settings["data"], entry.record.is_language_model), entry)
    return list(first.values())


def unique_names(names: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({at})" for at, name in enumerate(names, 1)]


def differing(settings: Sequence[Mapping[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]


def common_target(entries: Sequence[Entry]) -> float:
    """The highest validation accuracy that every run has reached."""
    return float(min(max(row[1] for row in entry.digest["epochs"]) for entry in entries))


def scaling(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """For each group of runs that differ only in devices and seed: its speed on each count."""
    groups: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        apart = (*_DEPEND_ON_DEVICES, "seed")
        rest = {k: v for k, v in entry.settings.items() if not k.startswith(apart)}
        groups[json.dumps(rest, sort_keys=True)].append(entry)
    keys, rows = differing([json.loads(key) for key in groups]), []
    for members in groups.values():
        speeds = defaultdict(list)
        for entry in members:
            speeds[entry.plan.devices].append(entry.speed)
        fewest = min(speeds)
        for count in sorted(speeds) if len(speeds) > 1 else []:
            speed = statistics.fmean(speeds[count])
            gain = speed / statistics.fmean(speeds[fewest])
            settings = members[0].settings
            rows.append(
                {
                    "group": " ".join(f"{k}={settings[k]}" for k in keys if k in settings),
                    "devices": count,
                    "speed": speed,
                    "unit": members[0].unit,
                    "gain": gain,
                    "efficiency": gain * fewest / count,
                }
            )
    return rows


def plans(entries: Sequence[Entry]) -> dict[str, Any]:
    """A column for each distinct plan, and a row for each of the largest split variables."""
    names = defaultdict(list)
    for entry in entries:
        names[json.dumps(entry.digest["plan"])].append(entry.name)
    distinct = [Plan.from_json(json.loads(text)) for text in names]
    placed = [{variable.path: variable for variable in plan.variables} for plan in distinct]
    split = {v.path: math.prod(v.shape) for p in distinct for v in p.variables if not v.replicated}
    largest = sorted(split, key=lambda path: -split[path])[:_MOST_VARIABLES]

    def cell(variable: Any) -> str:
        if variable is None:
            return "absent"
        if variable.replicated:
            return f"whole, {format_shape(variable.shape)}"
        return f"{format_spec(variable.spec)}, {format_shape(variable.shard_shape)} a device"

    return {
        "columns": list(zip(names.values(), distinct, strict=True)),
        "rows": {path: [cell(each.get(path)) for each in placed] for path in largest},
        "more": len(split) - len(largest),
    }
