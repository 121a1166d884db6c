"""`--vary KEY=A,B`: from values for each key to every combination of them."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from meshrun.config import yaml_text
from meshrun.config.experiment import Experiment
from meshrun.errors import InputError, unknown

Vary = Mapping[str, Any] | Iterable[str] | None
NAMED = "variant"  # its values are names under `variants` in params.yaml
MOST_RUNS = 1000


def as_axes(vary: Vary) -> dict[str, list[Any]]:
    """Accept a map from dotted keys to lists of values, or `KEY=A,B` texts."""
    if vary is None or isinstance(vary, Mapping):
        pairs = [(str(key), values) for key, values in (vary or {}).items()]
    else:
        texts = vary if isinstance(vary, Iterable) and not isinstance(vary, str) else [vary]
        pairs = [(key, values) for key, _, values in (str(text).partition("=") for text in texts)]
    axes: dict[str, list[Any]] = {}
    for key, values in ((key.strip(), values) for key, values in pairs):
        keys = [NAMED, *Experiment.model_fields]
        if key.partition(".")[0] not in keys or key.startswith(f"{NAMED}."):
            raise InputError(f"--vary: {unknown('key', key, keys)}")
        if key in axes:
            raise InputError(f"--vary: {key} is given twice. List its values once: {key}=A,B.")
        if isinstance(values, str):  # as a YAML list, so that a comma within {} or [] stays
            values = yaml_text.parse(f"[{values}]", f"the values of {key}")
        axes[key] = list(values) if isinstance(values, list | tuple) else [values]
        if not axes[key]:
            raise InputError(f"--vary: {key} has no values. Write {key}=A,B.")
        if len(set(map(format_value, axes[key]))) < len(axes[key]):
            raise InputError(f"--vary: {key} repeats a value. To repeat a variant, use --seeds.")
    return axes


def combinations(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """The last key changes fastest."""
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"--vary: that makes {count:,} runs, and the limit is {MOST_RUNS:,}.")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str).replace('"', "")


def format_settings(settings: Mapping[str, Any]) -> str:
    return " ".join(
        str(value) if key == NAMED else f"{key}={format_value(value)}"
        for key, value in settings.items()
    )
