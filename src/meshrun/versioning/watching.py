"""Let DVC see a user's data and model code.

dvc.yaml cannot look up their paths, so its stage `watch` writes their hashes into two files, on
which the other stages depend.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from meshrun.config.workspace import Workspace
from meshrun.files import atomic, write_json
from meshrun.progress import log

_FORMAT = 1
_SWITCH = re.compile(rb"(meshrun stage watch\b.*?always_changed: *)(true|false)", re.DOTALL)


def note_data(workspace: Workspace, experiment: str, signature: str | None) -> None:
    write_json(_file(workspace, experiment, "data"), {"version": _FORMAT, "signature": signature})


def note_model(
    workspace: Workspace,
    experiment: str,
    code: Mapping[str, str],
    weights: str | None,
    origin: str | None,
    tokenizer: str | None = None,
) -> None:
    document = {"version": _FORMAT, "code": code, "weights": weights}
    document |= {"init_from": origin} if origin else {}  # otherwise DVC would see a change
    document |= {"tokenizer": tokenizer} if tokenizer else {}
    write_json(_file(workspace, experiment, "model"), document)


def keep_watching(workspace: Workspace) -> None:
    """Have DVC run `watch` every time. Off until needed, so an idle `dvc repro` runs nothing."""
    pipeline = workspace.root / "dvc.yaml"
    text = pipeline.read_bytes() if pipeline.exists() else b""
    if not (switch := _SWITCH.search(text)):
        log.warning(
            "dvc.yaml has no stage `watch`, so DVC will not see your data or a model change. "
            "Copy dvc.yaml from a new `meshrun init`."
        )
    elif switch[2] == b"false":
        with atomic(pipeline) as draft:
            draft.write_bytes(_SWITCH.sub(rb"\1true", text, count=1))
        log.info("Set always_changed in dvc.yaml, so that every `dvc repro` looks at your files.")


def _file(workspace: Workspace, experiment: str, kind: str) -> Path:
    return workspace.root / "outputs" / experiment / f"watched-{kind}.json"
