"""result.json: the figures of a run that was trained and evaluated."""

from typing import Any

from meshrun.formats.document import FORMAT, Document


class Result(Document):
    """A run of `meshrun verify` is not evaluated, so it has no test figures and no warnings."""

    version: int = FORMAT
    experiment: str
    dataset: str
    engine: str
    devices: int
    processes: int
    compile_seconds: float
    steps: int
    kept_epoch: int
    kept_step: int | None = None
    validation_accuracy: float
    validation_loss: float | None  # None in a run that an earlier release trained
    validation_bits_per_byte: float | None = None
    examples_per_second: float
    tokens_per_second: float | None = None  # of text, without padding
    flops_per_second: float
    train_seconds: float
    data_wait_share: float
    weights_sha256: str
    peak_device_memory_bytes: int | None
    profile: dict[str, Any] | None
    peak_memory_bytes: int | None
    warnings: list[str] | None
    test_loss: float | None  # None in a run that an earlier release evaluated
    test_accuracy: float | None  # of a language model, the share of target tokens
    test_macro_f1: float | None
    test_perplexity: float | None = None
    test_bits_per_byte: float | None = None
    classes: list[str]
    run_dir: str
    mlflow_run_id: str | None  # None until MLflow has all of the run
    mlflow_url: str | None
