"""Sources of text, and the user's own: plain files, JSON Lines, CSV and Parquet."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from pydantic import PlainValidator

from meshrun.config.workspace import Workspace
from meshrun.data.images.examples import SPLITS, split_named
from meshrun.data.sources.own import Text
from meshrun.data.sources.source import Share, Source
from meshrun.data.storage.identities import identities
from meshrun.data.text.columns import Columns
from meshrun.data.text.listing import Listing, listed
from meshrun.data.text.writing import Described, write_listing
from meshrun.errors import InputError, unknown
from meshrun.files import json_sha256
from meshrun.formats.prepared import PreparedData
from meshrun.privacy import redact


def _location(value: object) -> str:
    if type(value) not in (str, int) or value == "" or "\0" in str(value):
        raise ValueError("should be a path, or a map with a path for each split")
    return str(value)


def _paths(value: object) -> str | dict[str, str]:
    if not isinstance(value, Mapping):
        return _location(value)
    paths = {}
    for name, location in value.items():
        if not (split := split_named(str(name))):
            raise ValueError(unknown("split", name, SPLITS).rstrip("."))
        if split in paths:
            raise ValueError(f"has two paths for {split}")
        paths[split] = _location(location)
    if "train" not in paths:
        raise ValueError("should have a path for train")
    return {split: paths[split] for split in SPLITS if split in paths}


Paths = Annotated[str | dict[str, str], PlainValidator(_paths)]


class TextSource(Source):
    """Nothing is known of its text until it has been read, so it writes itself."""

    validation: Share = 0.1
    test: Share = 0.1

    @property
    def is_text(self) -> bool:
        return True

    @property
    def shares(self) -> dict[str, float]:
        return {"validation": self.validation, "test": self.test}

    def recipe(self) -> dict[str, Any]:
        recipe = super().recipe()
        if isinstance(paths := recipe.get("path"), dict):
            recipe["path"] = {split: redact(path) for split, path in paths.items()}
        return recipe

    @abstractmethod
    def write(self, workspace: Workspace, folder: Path, earlier: PreparedData | None) -> Described:
        """Write its files into `folder`. It may share those of `earlier` that are the same."""

    def profile(self, workspace: Workspace) -> NoReturn:
        raise InputError("it is text, and this needs images.")

    def contents(self, workspace: Workspace, fresh: bool) -> NoReturn:
        self.profile(workspace)


class OwnText(TextSource):
    path: Paths
    text_column: Text | None = None
    label_column: Text | Literal[False] | None = None
    split_column: Text | None = None

    @property
    def may_change(self) -> bool:
        return True

    def listing(self, workspace: Workspace) -> Listing:
        return listed(self.path, workspace, by_class=self.label_column is not False)

    def signature(self, workspace: Workspace) -> str:
        return _sign(self.listing(workspace), workspace)

    def write(self, workspace: Workspace, folder: Path, earlier: PreparedData | None) -> Described:
        listing = self.listing(workspace)
        signature = _sign(listing, workspace)  # first, so that a change meanwhile shows next time
        columns = Columns(self.text_column, self.label_column, self.split_column)
        manifest, origin = write_listing(listing, columns, self.shares, workspace, folder, earlier)
        return Described(manifest, {"signature": signature} | origin)


def _sign(listing: Listing, workspace: Workspace) -> str:
    keys = identities([each.file for each in listing.files], workspace)
    facts = [(each.file.name, each.split, each.label) for each in listing.files]
    return json_sha256([facts, keys, listing.skipped])
