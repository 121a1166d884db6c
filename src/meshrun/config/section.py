"""Typed sections of params.yaml, and the wording of their mistakes."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from meshrun.errors import InputError, unknown


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def is_a_pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return text


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Count = Annotated[Integer, Field(ge=1)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Pattern = Annotated[str, AfterValidator(is_a_pattern)]


def unrecorded(default: Any) -> Any:
    """A key that a run's record leaves out at its default, as records older than the key do."""
    return Field(default, exclude_if=lambda value: value == default)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


S = TypeVar("S", bound=Section)


def validate(section: type[S], value: object, where: str) -> S:
    """Check `value`, found at the dotted key `where`."""
    try:
        return section.model_validate(value)
    except ValidationError as error:
        # A misspelt key is the cause of the missing key that comes with it.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(_explain(problems[0], section, where)) from None


def choose(kinds: Mapping[str, type[S]], value: object, where: str, *, tag: str, noun: str) -> S:
    """Check a map whose key `tag` says which of `kinds` it is. A bare name stands for the map."""
    fields = {tag: value} if isinstance(value, str) else value
    if not isinstance(fields, Mapping) or tag not in fields:
        raise InputError(
            f"{where}: should be a map with the key {tag!r}, one of "
            f"{', '.join(sorted(kinds))}; got {value!r:.200}."
        )
    name = fields[tag]
    if not isinstance(name, str) or name not in kinds:
        raise InputError(f"{where}.{tag}: {unknown(noun, name, kinds)}")
    return validate(kinds[name], fields, where)


def _explain(problem: ErrorDetails, section: type[Section], where: str) -> str:
    location = problem["loc"]
    key = ".".join(filter(None, [where, *map(str, location)]))
    if problem["type"] == "extra_forbidden":
        return f"{key}: {unknown('key', location[-1], section.model_fields)}"
    if problem["type"] == "missing":
        return f"{key}: this key is required. Add it."
    got: Any = problem["input"]
    if problem["type"] in ("model_type", "dict_type"):
        return f"{key}: should be a map of keys and values; got {got!r:.200}."
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    secret = location and not getattr(section.model_fields.get(str(location[0])), "repr", True)
    return f"{key}: {reason}; got {got!r:.200}." if location and not secret else f"{key}: {reason}."
