"""The data set that `--dataset` names."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshrun.config.params import Params
from meshrun.config.workspace import Workspace
from meshrun.data.dataset import Dataset, load_dataset
from meshrun.data.sources import SOURCES, Source
from meshrun.errors import InputError, unknown
from meshrun.privacy import redact
from meshrun.runs.saved_model import SavedModel

_SOURCE_OF = {".csv": "csv", ".tsv": "csv", ".txt": "csv", ".jsonl": "csv", ".npz": "npz"}
_OF_IDS = (".npy", ".bin")


def dataset_for(name: str, trained: SavedModel) -> Dataset:
    """The data that the model was trained on is split as it was then."""
    workspace, recipe = trained.workspace, trained.card.get("recipe", {})
    if name in (named := names_in(workspace)):
        dataset = load_dataset(name, workspace)
        if not trained_on(dataset.source, trained):
            return dataset
        as_then = {key: recipe[key] for key in ("validation", "test", "group") if key in recipe}
        return replace(dataset, source=dataset.source.model_copy(update=as_then))
    if not ("://" in name or Path(name).exists()):
        raise InputError(f"--dataset: no such path, and an {unknown('data set', name, named)}")
    fields = _keys_for(Path(name).suffix.lower(), trained)
    fields["path"] = name if "://" in name else str(Path(name).absolute())
    source = SOURCES[fields["source"]].model_validate(fields)
    if trained_on(source, trained):
        source = SOURCES[fields["source"]].model_validate(recipe | fields)
    return Dataset(workspace, redact(name), source, [])


def _keys_for(suffix: str, trained: SavedModel) -> dict[str, Any]:
    """Text and ids are read as the model's own were."""
    if not trained.text:
        return {"source": _SOURCE_OF.get(suffix, "folder")}
    recipe = trained.card.get("recipe", {})
    if suffix in _OF_IDS or (suffix not in _SOURCE_OF and not trained.tokenizer):
        return {"source": "tokens", "dtype": None if suffix == ".npy" else recipe.get("dtype")}
    # With a column, a plain file might be taken for a table.
    columns = ["text_column"] * (suffix != ".txt")
    columns = ["text_column", "label_column"] if trained.classes else columns
    unlabelled = {} if trained.classes else {"label_column": False}
    return {"source": "text"} | unlabelled | {key: recipe.get(key) for key in columns}


def trained_on(source: Source, trained: SavedModel) -> bool:
    def place(path: str | Mapping[str, str]) -> object:
        if not isinstance(path, str):
            return {split: place(each) for split, each in path.items()}
        return path.rstrip("/") if "://" in path else trained.workspace.locate(path).resolve()

    def origin(recipe: Mapping[str, Any]) -> tuple[object, ...]:
        return recipe.get("source"), recipe.get("name"), place(recipe.get("path", ""))

    return origin(source.recipe()) == origin(trained.card.get("recipe", {}))


def names_in(workspace: Workspace) -> list[str]:
    return list(Params.read(workspace).datasets) if workspace.params.exists() else []
