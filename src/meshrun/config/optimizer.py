"""The keys under an experiment's `optimizer` and `schedule`."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field

from meshrun.config.section import (
    Fraction,
    NonNegative,
    Number,
    Pattern,
    Positive,
    Section,
    Share,
    unrecorded,
)

Decay = Annotated[Number, Field(gt=0, le=1)]


class Factor(Section):
    match: Pattern
    factor: NonNegative


class Optimizer(Section):
    name: str
    learning_rate: NonNegative = 0.001
    weight_decay: NonNegative = 0.0
    decay: Literal["all", "matrices"] = unrecorded("all")
    clip_norm: Positive | None = unrecorded(None)
    learning_rate_factors: list[Factor] = unrecorded([])

    @property
    def slots(self) -> int:
        """How many arrays of each trainable variable's shape it keeps."""
        raise NotImplementedError


class Sgd(Optimizer):
    learning_rate: NonNegative = 0.01
    momentum: Fraction = 0.0
    nesterov: bool = False
    coupled_decay: bool = False

    @property
    def slots(self) -> int:
        return int(self.momentum > 0)


class RmsProp(Optimizer):
    rho: Fraction = 0.9
    momentum: Fraction = 0.0
    epsilon: Positive = 1e-7

    @property
    def slots(self) -> int:
        return 1 + int(self.momentum > 0)


class Adam(Optimizer):
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    epsilon: Positive = 1e-7

    @property
    def slots(self) -> int:
        return 2


class AdamW(Adam):
    weight_decay: NonNegative = 0.004


class Muon(AdamW):
    momentum: Fraction = 0.95
    nesterov: bool = True
    exclude: Pattern | None = "embed"  # matrices that AdamW trains, as it does all vectors


class Schedule(Section):
    name: str

    def on(self, replicas: int) -> Self:
        """The schedule for that many replicas, fixed so that it no longer depends on them."""
        return self


class Falling(Schedule):
    floor: Share = unrecorded(0.0)


class Exponential(Falling):
    decay: Decay = 0.6
    decay_on_replicas: Decay | None = None
    staircase: bool = False

    def on(self, replicas: int) -> Self:
        decay = self.decay_on_replicas if replicas > 1 and self.decay_on_replicas else self.decay
        return self.model_copy(update={"decay": decay, "decay_on_replicas": None})


class OneCycle(Falling):
    warmup: Fraction = 0.2


class Cosine(Falling):
    warmup: Fraction = 0.0


# The keys whose `name` decides which other keys they have.
KINDS: dict[str, Mapping[str, type[Section]]] = {
    "optimizer": {"sgd": Sgd, "rmsprop": RmsProp, "adam": Adam, "adamw": AdamW, "muon": Muon},
    "schedule": {
        "constant": Schedule,
        "exponential": Exponential,
        "one_cycle": OneCycle,
        "cosine": Cosine,
    },
}
