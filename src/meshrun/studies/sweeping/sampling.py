"""Which settings come next: a pure function of the trials so far.

Optuna's study is made anew for each trial, with a seed of that trial's own. So a sweep that was
interrupted tries what it would have tried anyway.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from meshrun import randomness
from meshrun.config.grid import format_value
from meshrun.studies.sweeping.space import Range, Space
from meshrun.studies.sweeping.trials import Trial

_MOST_DRAWS = 1000


def next_settings(space: Space, trials: Sequence[Trial], seed: int, sign: int) -> dict[str, Any]:
    """At random at first, and then by TPE. Settings that have been tried are drawn again.

    A score times `sign` is lower when it is better.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: _distribution(each) for key, each in space.items()}
    study = optuna.create_study()
    study.add_trials([_frozen(each, space, distributions, sign) for each in trials])
    tried = {format_value(each.settings) for each in trials}
    for draw in count():
        key = randomness.key(seed, "sweep", len(trials), draw) % 2**32
        first = optuna.samplers.TPESampler(seed=key, n_startup_trials=min(10, 3 + len(space)))
        study.sampler = optuna.samplers.RandomSampler(key) if draw else first
        drawn = study.ask(distributions).params
        settings = {
            name: each.rounded(drawn[name]) if isinstance(each, Range) else each[drawn[name]]
            for name, each in space.items()
        }
        if format_value(settings) not in tried or draw == _MOST_DRAWS:
            break
    return settings


def _distribution(values: Range | list[Any]) -> BaseDistribution:
    if not isinstance(values, Range):  # by position, since a choice may be a map
        return CategoricalDistribution(range(len(values)))
    if values.whole:
        return IntDistribution(int(values.low), int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _frozen(
    trial: Trial, space: Space, distributions: dict[str, BaseDistribution], sign: int
) -> FrozenTrial:
    """One without a score counts as the worst, so that the search leaves its settings."""
    params = {
        key: value if isinstance(each := space[key], Range) else _position(value, each)
        for key, value in trial.settings.items()
    }
    given: dict[str, Any] = {"params": params, "distributions": distributions}
    if trial.status == "pruned":
        done, score = trial.curve[-1]
        reported = {round(1000 * done): sign * score}
        return create_trial(state=TrialState.PRUNED, intermediate_values=reported, **given)
    if trial.score is None:  # TPE ranks a pruned trial without a report below all others
        return create_trial(state=TrialState.PRUNED, **given)
    return create_trial(value=sign * trial.score, **given)


def _position(value: object, choices: list[Any]) -> int:
    return list(map(format_value, choices)).index(format_value(value))
