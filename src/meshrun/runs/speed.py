"""Warn of a run that was far slower than earlier ones, or that waited for its data."""

import statistics
from collections.abc import Mapping
from typing import Any

from filelock import FileLock

from meshrun.cache_files import read_cached_json, write_cached_json
from meshrun.config.workspace import Workspace
from meshrun.files import json_sha256
from meshrun.formats.events import Trained
from meshrun.formats.record import Record
from meshrun.formats.run_folder import RunFolder

_FORMAT = 1
_FAR_SLOWER = 0.6  # a shared machine's speed varies by a third
_MOST_WAITING = 0.1
_LEAST_SECONDS = 0.5  # a shorter run's figures are noise
_COMPARED, _REMEMBERED = 10, 200
# What changes the work of a step.
_KEYS = (
    *("engine", "devices", "processes", "mesh", "sharding", "batch_size", "model"),
    *("rewrites", "augment", "precision", "accumulate"),
)


def speed_warnings(workspace: Workspace, folder: RunFolder) -> list[str]:
    """For a run that has trained. Its speed is remembered for the next ones."""
    record, trained = folder.read_record(), folder.events.last(Trained)
    if not trained or trained.train_seconds < _LEAST_SECONDS:
        return []
    warnings = []
    if (share := trained.data_wait_share) > _MOST_WAITING:
        warnings.append(
            f"The devices waited for data for {share:.0%} of the training time. Keep the "
            "workspace on a fast local disk, or raise batch_size if a step is very short."
        )
    if record.parent:  # the variants of a comparison are meant to differ
        return warnings
    now = _entry(record, trained.examples_per_second)
    path = workspace.state("speeds") / f"{record.experiment_name}.json"
    with FileLock(path.with_suffix(".lock")):
        history = (read_cached_json(path, _FORMAT) or {}).get("runs", [])
        write_cached_json(path, {"version": _FORMAT, "runs": [*history, now][-_REMEMBERED:]})
    return _slower(now, history, "rows" if record.text else "images") + warnings


def _entry(record: Record, images_per_second: float) -> dict[str, Any]:
    config = record.experiment
    work = {key: config[key] for key in _KEYS} | {
        "the images' shape": record.trained_on.image_shape,
        "the model's code": record.code,
    }
    optimizer = config.get("optimizer", {})
    slower = {"average": config.get("average"), "clipping": optimizer.get("clip_norm")}
    slower["muon"] = optimizer.get("name") == "muon"
    work |= {name: True for name, is_on in slower.items() if is_on}
    work |= {"the text's rows": record.text.to_json()} if record.text else {}
    packages = {f"the version of {name}": version for name, version in record.packages.items()}
    devices = [(d["kind"], d["name"], d["cores"]) for d in record.hardware.devices]
    return {
        "hardware": json_sha256([config["accelerator"], devices])[:12],
        "work": json_sha256(work)[:12],
        "facts": {name: json_sha256(value)[:12] for name, value in (work | packages).items()},
        "images_per_second": images_per_second,
    }


def _slower(now: Mapping[str, Any], history: list[dict[str, Any]], unit: str) -> list[str]:
    """Compare with runs of the same settings; if there are none, with any, naming what changed."""
    here = [run for run in history if run["hardware"] == now["hardware"]]
    earlier = ([run for run in here if run["work"] == now["work"]] or here)[-_COMPARED:]
    if not earlier:
        return []
    speed = now["images_per_second"]
    usual = statistics.median(run["images_per_second"] for run in earlier)
    if speed >= _FAR_SLOWER * usual:
        return []
    changed = [
        name
        for name, value in now["facts"].items()
        if any(run["facts"].get(name) != value for run in earlier)
    ]
    cause = (
        f"What has changed: {', '.join(changed)}."
        if changed
        else "Its settings and packages are the same, so look for another load on the machine."
    )
    return [
        f"This run was far slower than earlier ones on this hardware: {speed:,.0f} {unit}/s, "
        f"against a median of {usual:,.0f}. {cause}"
    ]
