"""`--set KEY=VALUE`: dotted keys, YAML values, and a map replaces the whole map."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from meshrun.config import yaml_text
from meshrun.config.experiment import DEFAULT_SECTIONS
from meshrun.config.optimizer import KINDS
from meshrun.errors import InputError

Overrides = Mapping[str, Any] | Iterable[str] | None
_BATCH_KEYS = {"batch_size", "batch_size_per_device"}
_LENGTH_KEYS = {"epochs", "steps"}


def as_mapping(overrides: Overrides) -> dict[str, Any]:
    """Accept a map from dotted keys to values, or `KEY=VALUE` texts."""
    if overrides is None or isinstance(overrides, Mapping):
        return {str(key): value for key, value in (overrides or {}).items()}
    if isinstance(overrides, str) or not isinstance(overrides, Iterable):
        overrides = [overrides]
    mapping = {}
    for assignment in overrides:
        key, equals, text = str(assignment).partition("=")
        if not equals or not key.strip():
            raise InputError(f"{assignment!r} should be KEY=VALUE, such as epochs=2.")
        value = mapping[key.strip()] = yaml_text.parse(text, f"the value of {key.strip()}")
        if key.strip() == "init_from" and type(value) in (int, float):  # an id such as 0123e456
            mapping["init_from"] = text.strip()
    return mapping


def apply(experiment: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    fields = _without_displaced(copy.deepcopy({**DEFAULT_SECTIONS, **experiment}), overrides)
    for key, value in overrides.items():
        *parents, leaf = key.split(".")
        section = fields
        for parent in parents:
            if parent in ("model", *KINDS) and isinstance(section.get(parent), str):
                section[parent] = {"name": section[parent]}
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
            if not isinstance(section, dict):
                raise InputError(f"cannot set {key}: {parent} is not a map. Set {parent} whole.")
        section[leaf] = copy.deepcopy(value)
    return fields


def _without_displaced(fields: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Drop what an override makes meaningless, such as Adam's betas once the name is sgd."""
    if _BATCH_KEYS & overrides.keys():
        fields = {key: value for key, value in fields.items() if key not in _BATCH_KEYS}
    if any(overrides.get(key) is not None for key in _LENGTH_KEYS):
        fields = {key: value for key, value in fields.items() if key not in _LENGTH_KEYS}
    for key, kinds in KINDS.items():
        kind = kinds.get(str(overrides.get(f"{key}.name")))
        if kind and isinstance(fields.get(key), dict):
            fields[key] = {k: v for k, v in fields[key].items() if k in kind.model_fields}
    return fields
