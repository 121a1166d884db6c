"""Which runs' scores can be set against one another."""

from collections.abc import Sequence

from meshrun.formats.record import Record
from meshrun.formats.text_task import CAUSAL_LM, MASK_RATE

LOSS, BITS = "validation_loss", "validation_bits_per_byte"
# A classifier's losses under different values of these keys cannot be compared. Its accuracies can.
IN_THE_LOSS = ("label_smoothing", "class_weight")
# These decide what a language model predicts, and so change its loss and its accuracy alike.
IN_THE_TARGETS = ("objective", "tokenizer", "context", "packing", "mask_rate")


def lower_is_better(metric: str) -> bool:
    return metric.endswith(("loss", "perplexity", "bits_per_byte", "seconds"))


def targets_of(record: Record) -> tuple[object, ...]:
    """Equal for runs that predict the same things, given the same data. Empty for a classifier."""
    if not ((task := record.text) and task.is_language_model):
        return ()
    rate = record.experiment.get("mask_rate") or MASK_RATE
    return task.objective, task.tokenizer_sha256, task.context, task.packing, rate


def predicts_whole_text(record: Record) -> bool:
    """If so, its bits a byte are those of the same bytes under any tokenizer and context."""
    task = record.text
    return bool(task and task.objective == CAUSAL_LM and task.packing and not task.loses_text)


def common_measure(records: Sequence[Record]) -> str | None:
    """The figure that ranks these language models, if there is one."""
    if len({record.trained_on.fingerprint for record in records}) > 1:
        return None
    if len(set(map(targets_of, records))) == 1:
        return LOSS
    if not all(map(predicts_whole_text, records)):
        return None
    # Ids have no bytes, but then no tokenizer changes them either.
    return LOSS if records[0].trained_on.kind == "tokens" else BITS
