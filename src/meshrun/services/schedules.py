"""The schedules that `retrain` keys ask for, and which of the missed ones still run."""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from meshrun.config.params import Params
from meshrun.config.workspace import PARAMS, Workspace
from meshrun.errors import InputError
from meshrun.progress import log
from meshrun.services.deployments import has_flow

if TYPE_CHECKING:
    from prefect.client.schemas.objects import FlowRun

FLOW = "retrain"


def retraining_schedules(workspace: Workspace) -> dict[str, dict[str, Any]]:
    """For each experiment that has one, a schedule as prefect.yaml would give it."""
    params, found = Params.read(workspace), {}
    for name in params.experiments:
        if (settings := params.retraining(name)) and settings.cron:
            from prefect.schedules import Cron

            try:
                Cron(settings.cron)
            except ValueError:
                raise InputError(
                    f"{PARAMS}: experiments.{name}.retrain.cron: should be a cron expression, such "
                    f'as "0 2 * * *" for 02:00 every day; got {settings.cron!r}.'
                ) from None
            found[name] = {
                "cron": settings.cron,
                "timezone": settings.timezone,
                "parameters": {"experiment": name},
                # By its slug, a schedule that was paused in Prefect's UI stays so.
                "slug": re.sub("[A-Z_]", lambda letter: f"-{ord(letter[0])}-", name),
            }
    return found


def check_schedules(workspace: Workspace) -> dict[str, str]:
    """When each experiment is retrained, in words."""
    schedules = retraining_schedules(workspace)
    if schedules and not has_flow(workspace, FLOW):
        log.warning(
            "Nothing is scheduled, since prefect.yaml has no flow `retrain`. Copy its entry, "
            "flows/ and tasks/ from a new `meshrun init`."
        )
        return {}
    return {name: "{cron} ({timezone})".format_map(each) for name, each in schedules.items()}


def in_prefects_form(schedule: dict[str, Any]) -> dict[str, Any]:
    """prefect.yaml has the timing beside the other keys, and Prefect's API has it apart."""
    if "schedule" in schedule:
        return schedule
    beside = {key: schedule[key] for key in ("active", "parameters", "slug") if key in schedule}
    return beside | {"schedule": {k: v for k, v in schedule.items() if k not in beside}}


def superseded(due: Sequence["FlowRun"]) -> list["FlowRun"]:
    """Of the overdue runs that one schedule has made, all but the latest. Never one asked for."""
    scheduled = sorted(
        (run for run in due if run.auto_scheduled), key=lambda run: str(run.expected_start_time)
    )
    latest = {
        (run.deployment_id, json.dumps(run.parameters, sort_keys=True)): run.id for run in scheduled
    }
    return [run for run in scheduled if run.id not in latest.values()]
