"""Compare a challenger with the champion in the way that suits them, if there is one."""

from typing import Any, NamedTuple

from meshrun.config.retraining import Retrain
from meshrun.data.images.example_index import ExampleIndex
from meshrun.formats.prepared import PreparedData
from meshrun.formats.text_task import CLASSIFICATION, MASK_RATE, MASKED_LM, TextTask
from meshrun.planning.job import Job
from meshrun.retraining import changes, gate, language_gate
from meshrun.retraining.champion import Champion, compare_models
from meshrun.retraining.gate import Check
from meshrun.retraining.indexes import Index
from meshrun.retraining.language import Trained, compare_losses
from meshrun.retraining.text_index import TextIndex
from meshrun.runs.saved_model import SavedModel
from meshrun.tracking.registry import ALIAS


class Comparison(NamedTuple):
    data: dict[str, Any]  # what it has, and what has changed in it
    checks: list[Check]
    scores: dict[str, Any]
    left_out: int


class Kind(NamedTuple):
    """All of a model that decides which others it can be compared with."""

    task: TextTask | None
    mask_rate: float
    takes_ids: bool

    @classmethod
    def of(cls, model: SavedModel, index: Index) -> "Kind":
        takes_ids = isinstance(index, TextIndex) and index.unit == "token"
        return cls(model.text, model.card.get("mask_rate") or MASK_RATE, takes_ids)

    def __str__(self) -> str:
        if not self.task or self.task.objective == CLASSIFICATION:
            return f"classifies {'texts' if self.task else 'images'}"
        return f"is a {self.task.objective} of {'token ids' if self.takes_ids else 'text'}"


def obstacle(ours: Kind, theirs: Kind) -> str | None:
    """Why their scores would not measure the same thing."""
    if str(ours) != str(theirs):
        return f"the champion {theirs}, and the challenger {ours}"
    if not (ours.task and theirs.task):
        return None
    is_masked = ours.task.objective == MASKED_LM
    if (is_masked or ours.takes_ids) and ours.task.tokenizer_sha256 != theirs.task.tokenizer_sha256:
        before, now = (
            repr(x.tokenizer) if x.tokenizer else "none" for x in (theirs.task, ours.task)
        )
        how = f"the tokens of {now} have changed"
        return (
            f"{'masked models' if is_masked else 'models of token ids'} need the same tokenizer, "
            f"and {how if before == now else f'it has changed from {before} to {now}'}"
        )
    if is_masked and ours.mask_rate != theirs.mask_rate:
        rates = f"from {theirs.mask_rate:g} to {ours.mask_rate:g}"
        return f"masked models need the same masks, and mask_rate has changed {rates}"
    if (
        is_masked
        and len({(x.vocabulary, x.mask_id, x.end_id) for x in (ours.task, theirs.task)}) > 1
    ):
        return "masked models need the same masks, and the vocabulary has changed"
    return None


def compare(
    job: Job,
    data: PreparedData,
    challenger: SavedModel,
    index: Index,
    champion: Champion | None,
    accept_labels: bool,
) -> Comparison:
    settings = job.config.retrain or Retrain()
    if champion and (
        why := obstacle(Kind.of(challenger, index), Kind.of(champion.model, champion.examples))
    ):
        finding = (
            f"The two models cannot be compared: {why}. To replace the champion all the same, "
            f"delete the alias {ALIAS} in MLflow, and retrain."
        )
        about = _changes(index, champion if champion.model.text and challenger.text else None)
        return Comparison(about, [Check("comparable", False, finding)], {"examples": 0}, 0)
    about = _changes(index, champion)
    if isinstance(index, TextIndex):
        models = [Trained(challenger, index)]
        if champion and isinstance(champion.examples, TextIndex):
            models.append(Trained(champion.model, champion.examples))
        losses = compare_losses(job, data, models)
        scores = language_gate.scores(losses, settings.confidence)
        return Comparison(
            about, language_gate.check_losses(losses, settings), scores, losses.left_out
        )
    answers = compare_models(job, data, index, challenger, champion)
    checks = gate.check_labels(about, settings, accepted=accept_labels) if champion else []
    return Comparison(
        about,
        checks + gate.check_answers(answers, settings),
        gate.scores(answers, settings.confidence),
        len(index.rows("validation")) - len(answers.truth),
    )


def _changes(index: Index, champion: Champion | None) -> dict[str, Any]:
    earlier, accepted = (champion.examples, champion.accepted) if champion else (None, None)
    if isinstance(index, TextIndex):
        return index.changes(earlier if isinstance(earlier, TextIndex) else None)
    labelled = (x if isinstance(x, ExampleIndex) else None for x in (earlier, accepted))
    return changes.in_data(index, *labelled)
