"""Whether a language model is promoted: a pure function of losses on pieces of validation text."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshrun.config.retraining import Retrain
from meshrun.retraining.gate import OVER_GUESSING, Check, significance
from meshrun.statistics.losses import FEWEST_PIECES, PairedLosses, Sums, rate_interval


class Losses(NamedTuple):
    """Each piece's total in nats. There are none if the pieces are too few."""

    unit: str  # what `sizes` count: byte, token or masked token
    sizes: Sums
    size: int  # this and the next are in bytes, or in tokens for `source: tokens`
    left_out: int
    is_sample: bool
    challenger: Sums | None = None
    champion: Sums | None = None
    guessing: Sums | None = None
    lost: Sequence[int] = ()  # what each model's tokenizer cannot represent, likewise

    def bits(self, nats: Sums) -> float:
        return float(nats.sum()) / max(1, float(self.sizes.sum())) / math.log(2)


def check_losses(losses: Losses, settings: Retrain) -> list[Check]:
    if losses.challenger is None:
        finding = (
            f"The validation text that has not been trained on makes {len(losses.sizes):,} of the "
            f"{FEWEST_PIECES} pieces that a test needs. Add text, or raise validation."
        )
        return [Check("examples", False, finding)]
    checks = [_beats_guessing(losses, max(OVER_GUESSING, settings.confidence))]
    return checks if losses.champion is None else [*checks, _beats_champion(losses, settings)]


def scores(losses: Losses, confidence: float) -> dict[str, Any]:
    """The figures that the checks rest on. Losses are in bits, and gains are shares."""
    found: dict[str, Any] = {"examples": len(losses.sizes), "size": losses.size}
    found |= {"unit": f"bits a {losses.unit}", "of": "sample" if losses.is_sample else "split"}
    for role in ("challenger", "champion", "guessing"):
        nats = getattr(losses, role)
        if nats is not None and np.isfinite(nats).all() and losses.sizes.any():
            interval = [end / math.log(2) for end in rate_interval(nats, losses.sizes)]
            found |= {role: losses.bits(nats), f"{role}_interval": interval}
    found |= dict(zip(("challenger_lost", "champion_lost"), losses.lost, strict=False))
    if {"challenger", "champion"} <= found.keys():
        assert losses.challenger is not None and losses.champion is not None
        paired = PairedLosses(losses.challenger, losses.champion)
        found |= {"gain": paired.gain, "p_value": paired.p_value()}
        found["gain_needed"] = paired.least_gain(confidence)
    return found


def _beats_guessing(losses: Losses, confidence: float) -> Check:
    assert losses.challenger is not None and losses.guessing is not None
    p = PairedLosses(losses.challenger, losses.guessing).p_value()
    passed = p <= 1 - confidence
    finding = (
        f"Its loss of {losses.bits(losses.challenger):.3f} bits a {losses.unit} is "
        f"{'' if passed else 'not '}clearly below the {losses.bits(losses.guessing):.3f} of "
        f"guessing by how common each token is {significance(p, confidence)}."
    )
    return Check("guessing", passed, finding)


def _beats_champion(losses: Losses, settings: Retrain) -> Check:
    assert losses.challenger is not None and losses.champion is not None
    paired = PairedLosses(losses.challenger, losses.champion)
    p = paired.p_value(-(settings.margin or 0))
    passed = p <= 1 - settings.confidence
    claim = "better than the champion"
    if settings.margin:
        claim = f"no more than {100 * settings.margin:g}% worse than the champion"
    finding = (
        f"It is {'' if passed else 'not '}shown to be {claim}: its loss is "
        f"{losses.bits(paired.ours):.3f} bits a {losses.unit} against "
        f"{losses.bits(paired.theirs):.3f}, which is {abs(paired.gain):.2%} "
        f"{'lower' if paired.gain >= 0 else 'higher'}, over {len(losses.sizes):,} pieces of text "
        f"{significance(p, settings.confidence)}."
    )
    return Check("paired test", passed, finding)
