"""Choose a score that means the same in all of a sweep's trials."""

from meshrun.config.experiment import Experiment
from meshrun.errors import InputError
from meshrun.formats.comparable import IN_THE_LOSS, IN_THE_TARGETS, LOSS
from meshrun.formats.text_task import CAUSAL_LM, CLASSIFICATION
from meshrun.planning.job import Job
from meshrun.progress import log
from meshrun.studies.sweeping import space


def monitoring(job: Job, values: space.Space) -> tuple[Job, bool]:
    """`job` with that score as its `monitor`, and whether to turn the loss into bits a byte."""
    configs = [each.config for each in space.extremes(job, values)]
    is_language_model = any(config.objective != CLASSIFICATION for config in configs)
    keys = IN_THE_TARGETS if is_language_model else IN_THE_LOSS
    changing = " and ".join(k for k in keys if len({_value(c, k) for c in configs}) > 1)
    if not changing or not (is_language_model or job.config.monitor == LOSS):
        return job, False
    if not is_language_model:
        log.info(
            "Trials are ranked by validation_accuracy, since the loss depends on %s.", changing
        )
        return job.varied({"monitor": "validation_accuracy"}), False
    if not all(config.objective == CAUSAL_LM and config.packing for config in configs):
        raise InputError(
            f"--vary: trials that differ in {changing} would predict different tokens, so no one "
            "score ranks them. Only a causal_lm with packing can vary its tokenizer or context in "
            "a sweep. `meshrun compare` can vary any key."
        )
    return job if job.config.monitor == LOSS else job.varied({"monitor": LOSS}), True


def check_tokenizers(job: Job, values: space.Space) -> None:
    """For bits a byte: what a tokenizer drops is never predicted, which would flatter it."""
    for key, ends in values.items():
        tasks = [each.text.task for each in space.extremes(job, {key: ends}) if each.text]
        differ = len({task.tokenizer_sha256 for task in tasks}) > 1
        for task in (task for task in tasks if differ and task.loses_text):
            raise InputError(
                f"--vary: the tokenizer {task.tokenizer} does not give all of the text back, so "
                "its bits a byte cannot be ranked against another's. Leave it out."
            )


def _value(config: Experiment, key: str) -> object:
    if key == "tokenizer":  # by default it is the model's own
        return config.tokenizer or str(config.model.get("id"))
    return getattr(config, key)
