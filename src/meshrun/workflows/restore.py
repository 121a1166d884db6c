"""`meshrun restore`: a run's data from DVC, and its parameters from its folder or MLflow."""

import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from meshrun.config.experiment import Experiment
from meshrun.config.params import Params
from meshrun.config.workspace import PARAMS, Workspace
from meshrun.data.dataset import Dataset
from meshrun.data.sources.stored import Stored
from meshrun.data.text.tokenizer import BYTES, CHARACTERS
from meshrun.errors import InputError, MeshrunError
from meshrun.files import atomic
from meshrun.formats.prepared import PreparedData
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import TextTask
from meshrun.models import code
from meshrun.planning.text import tokenised
from meshrun.progress import log
from meshrun.runs.references import resolve_record
from meshrun.tracking.store import Store
from meshrun.versioning.datasets import prepare


def restore(run_id: str | Path, *, workspace: Workspace | None = None) -> dict[str, Any]:
    """Add a data set and an experiment to params.yaml that are exactly the run's.

    `run_id` is any run reference. Nothing that the workspace has is changed.
    """
    workspace = workspace or Workspace.find()
    found, params = resolve_record(run_id, workspace), Params.read(workspace)
    if found.path:
        record = RunFolder(found.path).read_record()
    else:
        with tempfile.TemporaryDirectory(prefix="meshrun-") as scratch:
            file = Store(workspace).download(f"runs:/{found.run_id}/run.json", Path(scratch))
            record = RunFolder(file.parent).read_record()
    if not record.data:
        raise InputError(f"{run_id} trained nothing. Name one of the runs under it.")
    name = f"restored-{(found.run_id or record.id)[:8]}"
    experiment = record.experiment | {"dataset": name}
    del experiment["batch_size_per_device"]  # batch_size says the same
    source = Stored(source="dvc", hash=record.data.dvc_hash)
    if params.datasets.get(name, source.recipe()) != source.recipe():
        raise InputError(f"{PARAMS} has another data set called {name}. Rename it.")

    data = prepare(Dataset(workspace, name, source, params.built_from(name)))
    if params.experiments.get(name, experiment) != experiment:
        log.warning("%s has an experiment %s already, which differs. It is kept.", PARAMS, name)
    _add(workspace.params, name, {"datasets": source.recipe(), "experiments": experiment})
    _compare_code(workspace, record.code)
    if record.text and experiment.get("tokenizer") not in (None, CHARACTERS, BYTES):
        _compare_tokenizer(Experiment.parse(experiment, name), data, workspace, record.text)
    return {"name": name, "experiment": experiment, "data": data.to_json()}


def _add(path: Path, name: str, entries: Mapping[str, Any]) -> None:
    yaml = YAML()  # it keeps comments
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    document = yaml.load(path.read_text(encoding="utf-8-sig"))
    for section, entry in entries.items():
        if not document.get(section):
            document[section] = {name: entry}
        elif name not in document[section]:  # at the end it would take the next key's comment
            document[section].insert(0, name, entry)
    yaml.dump(document, text := io.StringIO())
    with atomic(path.resolve()) as draft:
        draft.write_text(text.getvalue(), encoding="utf-8")


def _compare_tokenizer(
    config: Experiment, data: PreparedData, workspace: Workspace, then: TextTask
) -> None:
    try:
        if tokenised(config, data, workspace).task.tokenizer_sha256 == then.tokenizer_sha256:
            return
        problem = f"The tokenizer {config.tokenizer} has changed since that run."
    except MeshrunError as error:
        problem = str(error)
    log.warning("%s The run's own is in its folder, as tokenizer/, and in its export.", problem)


def _compare_code(workspace: Workspace, then: Mapping[str, str]) -> None:
    now = {file: workspace.root / file for file in then}
    digests = code.digests({file: path.read_bytes() for file, path in now.items() if path.exists()})
    if changed := [file for file in then if digests.get(file) != then[file]]:
        log.warning(
            "%s has changed since that run. The run's copy is among its artifacts, under code/.",
            ", ".join(changed),
        )
