"""Whether a challenger is promoted: a pure function of answers on validation examples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.config.retraining import Retrain
from meshrun.errors import some
from meshrun.objectives.classification import paired_score
from meshrun.statistics.accuracy import Paired, at_least, wilson

OVER_GUESSING = 0.99  # the least confidence required that a model beats guessing
Names = NDArray[np.str_]


@dataclass(frozen=True)
class Answers:
    """Class names, one an example, since the two models may number their classes differently."""

    truth: Names
    challenger: Names
    champion: Names | None = None
    # If the challenger has new classes: its answers when limited to the champion's classes, and a
    # mask of the examples that belong to those classes.
    restricted: Names | None = None
    familiar: NDArray[np.bool_] | None = None


class Check(NamedTuple):
    name: str
    passed: bool
    finding: str


def check_labels(changes: Mapping[str, Any], settings: Retrain, *, accepted: bool) -> list[Check]:
    """`changes` are those of the data since the champion's."""
    count, of = changes["unaccepted_labels"], changes["labels_compared"]
    relabelled = (
        f"{count:,} of {of:,} examples ({count / max(1, of):.1%}) have another label than before, "
        f"and max_relabelled allows {100 * settings.max_relabelled:g}%."
    )
    checks = [Check("relabelling", count <= settings.max_relabelled * of, relabelled)]
    if gone := changes["unaccepted_lost_classes"]:
        checks.append(Check("lost classes", False, f"The data no longer has {some(gone)}."))
    ending = (
        " That was accepted." if accepted else " If that is right, retrain with --accept-labels."
    )
    return [
        each if each.passed else Check(each.name, accepted, each.finding + ending)
        for each in checks
    ]


def check_answers(answers: Answers, settings: Retrain) -> list[Check]:
    if not len(answers.truth):
        finding = "Every validation example has been trained on. Add examples, or raise validation."
        return [Check("examples", False, finding)]
    checks = [_beats_guessing(answers, max(OVER_GUESSING, settings.confidence))]
    if answers.champion is not None:
        checks += [_beats_champion(answers, settings), _keeps_classes(answers, settings)]
        checks += _no_worse_on_old_classes(answers, settings)
    return checks


def scores(answers: Answers, confidence: float) -> dict[str, Any]:
    """The figures that the checks rest on."""
    count = len(answers.truth)
    found: dict[str, Any] = {"examples": count}
    if not count:
        return found
    for role, predicted in [("challenger", answers.challenger), ("champion", answers.champion)]:
        if predicted is not None:
            accuracy = float(np.mean(predicted == answers.truth))
            found |= {role: accuracy, f"{role}_interval": list(wilson(accuracy, count))}
    found["guessing"] = _commonest(answers.truth)
    found["smallest_gain"] = Paired(0, 0, count).least_gain(confidence)
    if answers.champion is not None:
        paired = paired_score(answers.truth, answers.challenger, answers.champion)
        found |= {"wins": paired.wins, "losses": paired.losses, "p_value": paired.p_value()}
        found["gain_needed"] = paired.least_gain(confidence)
    return found


def _commonest(truth: Names) -> float:
    return float(np.unique(truth, return_counts=True)[1].max() / len(truth))


def _beats_guessing(answers: Answers, confidence: float) -> Check:
    count, right = len(answers.truth), int((answers.challenger == answers.truth).sum())
    p = at_least(right, count, chance := _commonest(answers.truth))
    passed = p <= 1 - confidence
    finding = (
        f"Its {right / count:.1%} on {count:,} examples is {'' if passed else 'not '}clearly above "
        f"the {chance:.1%} of guessing the commonest class {significance(p, confidence)}."
    )
    return Check("guessing", passed, finding)


def _beats_champion(answers: Answers, settings: Retrain) -> Check:
    assert answers.champion is not None
    paired = paired_score(answers.truth, answers.challenger, answers.champion)
    p = paired.p_value(-(settings.margin or 0))
    passed = p <= 1 - settings.confidence
    claim = "better than the champion"
    if settings.margin:
        claim = f"no more than {100 * settings.margin:g} points worse than the champion"
    finding = (
        f"It is {'' if passed else 'not '}shown to be {claim}: it alone is right on "
        f"{paired.wins:,} of {paired.examples:,} examples, and the champion alone on "
        f"{paired.losses:,} {significance(p, settings.confidence)}."
    )
    return Check("paired test", passed, finding)


def _keeps_classes(answers: Answers, settings: Retrain) -> Check:
    """A single example that flips is chance, however large a share of its class it is."""
    assert answers.champion is not None
    classes, place = np.unique(answers.truth, return_inverse=True)
    before, now = (
        np.bincount(place[predicted == answers.truth], minlength=len(classes))
        for predicted in (answers.champion, answers.challenger)
    )
    lost = before - now
    collapsed = (lost > settings.max_recall_drop * before) & (lost >= np.where(now, 3, 2))
    if not collapsed.any():
        return Check("classes", True, "No class has collapsed.")
    worst = int(np.argmax(lost * collapsed))
    finding = (
        f"The class {str(classes[worst])!r} has collapsed: the champion gets {before[worst]:,} of "
        f"its {np.sum(place == worst):,} examples right, and the challenger {now[worst]:,}."
    )
    others: Sequence[str] = np.delete(classes, worst)[np.delete(collapsed, worst)].tolist()
    return Check("classes", False, finding + f" So has {some(others)}." * bool(others))


def _no_worse_on_old_classes(answers: Answers, settings: Retrain) -> Iterator[Check]:
    """The champion gets a new class all wrong, which must not hide a loss on the others."""
    old = answers.familiar
    if answers.restricted is None or answers.champion is None or old is None or not old.any():
        return
    paired = paired_score(answers.truth[old], answers.restricted[old], answers.champion[old])
    worse = paired.reversed().p_value(settings.margin or 0) <= 1 - settings.confidence
    finding = (
        f"On the champion's own classes it is {'' if worse else 'not '}shown to be worse: it alone "
        f"is right on {paired.wins:,} of {paired.examples:,} examples, and the champion alone on "
        f"{paired.losses:,}."
    )
    yield Check("old classes", not worse, finding)


def significance(p: float, confidence: float) -> str:
    shown = "p < 0.0001" if p < 1e-4 else f"p = {p:.2g}"
    return f"({shown}; {1 - confidence:.2g} or less is needed)"
