"""The keys under an experiment's `retrain`. docs/guides/retraining.md is their reference."""

from typing import Annotated, Any
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator

from meshrun.config.section import Count, Number, Section

_GATE = {"confidence", "margin", "max_relabelled", "max_recall_drop"}


def is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


class Retrain(Section):
    cron: str | None = "0 2 * * *"
    timezone: str = "UTC"
    confidence: Annotated[Number, Field(gt=0.5, lt=1)] = 0.95
    margin: Annotated[Number, Field(gt=0, lt=1)] | None = None
    max_relabelled: Annotated[Number, Field(ge=0, le=1)] = 0.05
    max_recall_drop: Annotated[Number, Field(ge=0, le=1)] = 0.5
    from_champion: bool = False
    push: bool = True
    keep_runs: Count = 10
    webhook: str | None = Field(default=None, repr=False)
    alert_after: Count = 3

    @property
    def gate(self) -> dict[str, Any]:
        """The keys that can change a decision."""
        return self.model_dump(include=_GATE, exclude_defaults=True)

    @field_validator("cron")
    @classmethod
    def _has_fields(cls, cron: str | None) -> str | None:
        if cron is not None and not (cron.startswith("@") or 5 <= len(cron.split()) <= 7):
            raise ValueError('should have five fields, such as "0 2 * * *" for 02:00 every day')
        return cron

    @field_validator("timezone")
    @classmethod
    def _exists(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError("should be a time zone, such as UTC or Europe/Paris") from None
        return name

    @field_validator("webhook")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not is_web_address(url):
            raise ValueError("should be an http:// or https:// URL")
        return url
