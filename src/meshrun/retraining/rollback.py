"""`meshrun rollback`, and what keeps a retraining from undoing it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from meshrun.config.params import Params, blame
from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, unknown
from meshrun.progress import log
from meshrun.retraining.champion import examples_of
from meshrun.retraining.changes import RECIPE, Inputs, between
from meshrun.retraining.gate import Check
from meshrun.retraining.indexes import Index, repeats
from meshrun.tracking.failures import NotFoundError, StoreError
from meshrun.tracking.registry import Registry, Version
from meshrun.tracking.store import Store

_TAG = "rolled_back"
_GROWTH = 0.1  # with this share of new examples, the data no longer counts as the same


def rollback(experiment: str, *, workspace: Workspace | None = None) -> dict[str, Any]:
    """Make the champion's predecessor the champion again. Returns what `--json` prints."""
    workspace = workspace or Workspace.find()
    names = Params.read(workspace).experiments
    if experiment not in names:
        with blame():
            raise InputError(unknown("experiment", experiment, names))
    registry = Registry(Store(workspace), experiment)
    if not (champion := registry.champion()):
        raise InputError(
            f"{experiment} has no champion in MLflow at {registry.store.name}, so there is nothing "
            "to roll back."
        )
    versions = {version.number: version for version in registry.versions()}
    if not (before := _predecessor(champion, versions)):
        raise InputError(
            f"the champion of {experiment}, version {champion.number}, has no earlier champion "
            "to go back to."
        )
    # Tag first, so that an interruption between the two calls leaves the champion unchanged.
    registry.tag(champion, _TAG, time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()))
    registry.set_champion(before)
    return {
        "experiment": experiment,
        "champion_version": before.number,
        "rolled_back_version": champion.number,
        "barred": _barred(champion, before),
    }


def _predecessor(champion: Version, versions: Mapping[int, Version]) -> Version | None:
    """The version that it replaced; or, if that is unknown or gone, the last earlier champion."""
    replaced = champion.tags.get("replaces", "")
    if replaced.isdecimal() and int(replaced) in versions:
        return versions[int(replaced)]
    earlier = [
        version
        for version in versions.values()
        if version.number < champion.number
        and version.tags.get("status") == "promoted"
        and _TAG not in version.tags
    ]
    return earlier[-1] if earlier else None


def _barred(version: Version, before: Version | None) -> list[str]:
    """A challenger that shares all of these inputs with `version` counts as a repeat of it.

    If that version changed the parameters or the code, those are barred whatever the data.
    """
    ours, theirs = version.decision, before and before.decision
    recipe = [key for key in RECIPE if key != "tokenizer" or (ours and key in ours["inputs"])]
    if ours and theirs and _differ(ours["inputs"], theirs["inputs"], RECIPE):
        return recipe
    return ["data", *recipe]


def _differ(ours: Inputs, theirs: Inputs, keys: Sequence[str]) -> bool:
    return any(key in keys for key in between(ours, theirs))


def _nearly_repeats(
    registry: Registry, version: Version, before: Version, inputs: Inputs, examples: Index
) -> bool:
    """Data mostly grows, and a few more photos must not let a rolled-back bad batch through."""
    ours = version.decision
    if not (ours and before.decision) or _differ(ours["inputs"], inputs, RECIPE):
        return False
    try:
        theirs, earlier = (examples_of(registry.store, str(v.run_id)) for v in (version, before))
    except NotFoundError as error:  # their runs have been deleted
        log.warning("Only an exact repeat of version %d is kept out: %s", version.number, error)
        return False
    except StoreError:
        raise
    except InputError as error:
        raise InputError(
            f"cannot tell whether this repeats version {version.number}, which was rolled back "
            f"to version {before.number}: {error}\nTo go on without that check, delete that "
            f"version's tag {_TAG} in MLflow."
        ) from None
    return repeats(examples, theirs, earlier, _GROWTH)


def check_rollbacks(
    registry: Registry, inputs: Inputs, weights: str, examples: Index
) -> Iterator[Check]:
    versions = {version.number: version for version in registry.versions()}
    champion = registry.champion()
    for version in versions.values():
        if _TAG not in version.tags or (champion and champion.number == version.number):
            continue
        before = _predecessor(version, versions)
        barred, decision = _barred(version, before), version.decision
        if decision and not _differ(decision["inputs"], inputs, barred):
            same = f"{', '.join(barred[:-1])} and {barred[-1]}"
        elif version.tags.get("weights_sha256") == weights:
            same = "weights"
        elif before and _nearly_repeats(registry, version, before, inputs, examples):
            same = "parameters, the code and nearly the data"
        else:
            continue
        finding = (
            f"It has the {same} of version {version.number}, which was rolled back. To allow it, "
            f"delete that version's tag {_TAG} in MLflow, and retrain with --force."
        )
        yield Check("rollback", False, finding)
        return
