"""Do two probed runs agree? Pure functions of what they recorded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.formats.events import GRADIENT_NORM, StepEnded
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.zipped import read_npz

# All relative. Beside the losses, what the first step computes is compared, since a fault shows
# there before rounding has grown. One ReLU that flips moves a gradient by several percent.
LIMITS = {
    "first_loss": 1e-5,
    "loss": 2e-3,
    "output": 1e-3,
    "gradient": 0.2,
    "gradient_norm": 5e-2,
    "statistic": 1e-3,
    "validation": 5e-2,
    "average": 0.2,
}
_DESCRIPTIONS = {
    "output": "its output at step 1",
    "gradient": "the gradient of {variable} at step 1",
    "statistic": "{variable} after step 1",
    "average": "how far the average of {variable} has moved by the end",
}
Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Trace:
    losses: list[float]
    notes: Arrays  # probe.npz
    first_norm: float | None = None  # of the gradient, where it is clipped

    @classmethod
    def read(cls, folder: RunFolder) -> "Trace":
        steps = list(folder.events.of_kind(StepEnded))
        losses = [event.loss or 0 for event in steps]
        return cls(losses, read_npz(folder.probe), steps[0].scores.get(GRADIENT_NORM))

    def of_kind(self, kind: str) -> Arrays:
        start = f"{kind}:"
        return {k.removeprefix(start): v for k, v in self.notes.items() if k.startswith(start)}


class Difference(NamedTuple):
    what: str
    value: float
    limit: float
    layer: str | None = None
    early: bool = True  # it arises in the first step

    @property
    def too_large(self) -> bool:
        return not self.value <= self.limit  # also true for NaN

    def __str__(self) -> str:
        return f"{self.what} differs by {self.value:.1e} (limit {self.limit:.0e})"


class Judgement(NamedTuple):
    status: str  # ok, disagrees or inconclusive
    reason: str | None = None
    layer: str | None = None


def loss_differences(reference: Trace, other: Trace) -> list[float]:
    pairs = zip(reference.losses, other.losses, strict=True)
    return [abs(theirs - ours) / max(abs(ours), 1e-30) for ours, theirs in pairs]


def differences(reference: Trace, other: Trace) -> list[Difference]:
    """In the order of computing: the forward pass, the backward pass, and the later steps."""
    first, *later = loss_differences(reference, other)
    return [
        *_by_layer("output", reference, other),
        Difference("the first loss", first, LIMITS["first_loss"]),
        *_norm(reference, other),
        *_by_layer("gradient", reference, other),
        *_by_layer("statistic", reference, other),
        _validation(reference.notes["validation:logits"], other.notes["validation:logits"]),
        *(
            Difference(f"the loss of step {step}", value, LIMITS["loss"], early=False)
            for step, value in enumerate(later, 2)
        ),
        *(each._replace(early=False) for each in _by_layer("average", reference, other)),
    ]


def certain_faults(reference: Trace, other: Trace, nudged: Sequence[Trace]) -> list[Difference]:
    """Differences in the first step that rounding cannot explain: one ulp moves them far less."""
    runs = (differences(reference, run) for run in (other, *nudged))
    return [
        found
        for found, *noise in zip(*runs, strict=True)
        if found.too_large and found.early and all(each.value < each.limit / 10 for each in noise)
    ]


def judge(reference: Trace, other: Trace, nudged: Sequence[Trace]) -> Judgement:
    """`nudged` are the reference again, from weights that were moved by one ulp."""
    if not (excesses := [each for each in differences(reference, other) if each.too_large]):
        return Judgement("ok")
    sensitive = any(each.too_large for run in nudged for each in differences(reference, run))
    if sensitive and not (excesses := certain_faults(reference, other, nudged)):
        return Judgement("inconclusive")
    if culprit := next((each for each in excesses if each.layer), None):
        return Judgement(
            "disagrees",
            f"the first layer that differs is {culprit.layer}: {culprit}.",
            culprit.layer,
        )
    if excesses[0].early:
        return Judgement("disagrees", f"{excesses[0]}, though every layer agrees in training.")
    changes = dict(_errors("change", reference, other))
    layer = _layer(next(name for name, e in changes.items() if e >= max(changes.values()) / 2))
    reason = f"{excesses[0]}. Step 1 agrees; by the end, the first layer that differs is {layer}."
    return Judgement("disagrees", reason, layer)


def _norm(reference: Trace, other: Trace) -> Iterator[Difference]:
    if ours := reference.first_norm:
        error = abs((other.first_norm or 0) - ours) / ours
        yield Difference("the gradient's norm at step 1", error, LIMITS["gradient_norm"])


def _by_layer(kind: str, reference: Trace, other: Trace) -> Iterator[Difference]:
    for name, error in _errors(kind, reference, other):
        layer = name if kind == "output" else _layer(name)
        yield Difference(_DESCRIPTIONS[kind].format(variable=name), error, LIMITS[kind], layer)


def _layer(path: str) -> str:
    return path.rpartition("/")[0] or path


def _errors(kind: str, reference: Trace, other: Trace) -> Iterator[tuple[str, float]]:
    ours, theirs = reference.of_kind(kind), other.of_kind(kind)
    # Some values are pure rounding noise, such as the gradient of a bias before BatchNorm,
    # or the mean of what BatchNorm has centred.
    largest = max(map(_rms, ours.values()), default=0)
    shares = {"output": 0, "gradient": 1e-4, "change": 1e-4, "statistic": 1e-2, "average": 1e-2}
    floor = max(1e-30, shares[kind] * largest)
    for name, array in ours.items():
        comparable = name in theirs and theirs[name].shape == array.shape
        yield name, _rms(theirs[name] - array) / max(_rms(array), floor) if comparable else np.inf


def _rms(array: NDArray[Any]) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64))))


def _validation(ours: NDArray[Any], theirs: NDArray[Any]) -> Difference:
    """Row by row, so that an example that is lost, repeated or moved shows."""
    limit = LIMITS["validation"]
    if ours.shape != theirs.shape:
        return Difference(
            f"evaluation, which saw {len(theirs)} examples of {len(ours)},", np.inf, limit
        )
    errors = np.sqrt(np.mean(np.square(theirs - ours, dtype=np.float64), axis=1))
    row = int(errors.argmax())
    what = f"the prediction for validation example {row} after step 1"
    return Difference(what, float(errors[row]) / max(_rms(ours), 1e-30), limit)
