"""params.yaml as a whole.

An entry is checked when it is used, so a mistake in one experiment does not stop the others.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from pydantic import field_validator

from meshrun.config import yaml_text
from meshrun.config.overrides import as_mapping
from meshrun.config.retraining import Retrain
from meshrun.config.section import Section, validate
from meshrun.config.workspace import PARAMS, Workspace
from meshrun.errors import InputError, unknown

# Names become folders, DVC stage names and parts of DVC's dotted keys.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,99}")


@contextmanager
def blame(origin: str = PARAMS, joint: str = ": ") -> Iterator[None]:
    """Prefix `origin` to the message of any InputError that the block raises."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(f"{origin}{joint}"):  # from an inner block of the same origin
            raise
        raise type(error)(f"{origin}{joint}{error}") from None


class Params(Section):
    repro: list[str] = []
    datasets: dict[str, Any] = {}
    experiments: dict[str, Any] = {}
    variants: dict[str, Any] = {}

    @field_validator("repro", "datasets", "experiments", "variants", mode="wrap")
    @classmethod
    def _may_be_blank(cls, value: object, check: Any, info: Any) -> object:
        return check(cls.model_fields[info.field_name].default if value is None else value)

    @classmethod
    def read(cls, workspace: Workspace) -> Self:
        document = yaml_text.read(workspace.params)
        with blame():
            if not isinstance(document, Mapping):
                raise InputError("should be a map with the keys datasets and experiments.")
            params = validate(cls, document, "")
            for name in (*params.datasets, *params.experiments, *params.variants):
                if not _NAME.fullmatch(name):
                    raise InputError(
                        f"rename {name!r}: a name has up to 100 letters, digits, '_' and '-'."
                    )
        return params

    def variant(self, name: str) -> dict[str, Any]:
        """The overrides that `name` stands for."""
        if name not in self.variants:
            raise InputError(f"variants: {unknown('variant', name, self.variants)}")
        if not isinstance(overrides := self.variants[name] or {}, Mapping):
            raise InputError(
                f"variants.{name}: should be a map from an experiment's keys to values; "
                f"got {overrides!r:.200}."
            )
        return as_mapping(overrides)

    def retraining(self, name: str) -> Retrain | None:
        """An experiment's `retrain`, whatever is wrong with its other keys."""
        fields = self.experiments.get(name)
        if not isinstance(fields, Mapping) or fields.get("retrain") is None:
            return None
        with blame():
            return validate(Retrain, fields["retrain"], f"experiments.{name}.retrain")

    def built_from(self, dataset: str) -> list[str]:
        """The experiments of `dvc repro` that train on `dataset`."""
        return [
            name
            for name in self.repro
            if isinstance(fields := self.experiments.get(name), Mapping)
            and fields.get("dataset") == dataset
        ]
