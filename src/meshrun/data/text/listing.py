"""The files that a `path` names, with the split and the class that their names give them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from meshrun.config.workspace import Workspace
from meshrun.data.images import layout
from meshrun.data.images.examples import Example, Skipped
from meshrun.data.images.rows import split_by_folder
from meshrun.data.images.split_names import divides, splits_of
from meshrun.data.storage.file import File
from meshrun.data.storage.places import place_of
from meshrun.errors import InputError
from meshrun.privacy import redact

NO_LABELS = "to train without labels, set `label_column: false`"
PLAIN, DELIMITED, JSON_LINES, PARQUET = "plain", "delimited", "JSON Lines", "Parquet"
_FORMATS = {
    **dict.fromkeys(["txt", "text", "md", "rst"], PLAIN),
    **dict.fromkeys(["csv", "tsv"], DELIMITED),
    **dict.fromkeys(["jsonl", "ndjson", "json"], JSON_LINES),
    **dict.fromkeys(["parquet", "pq"], PARQUET),
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_NO_CLASS = re.compile(r"unsup(ervised)?|unlabell?ed")  # IMDB has train/unsup


class TextFile(NamedTuple):
    file: File  # named from the `path` on, so that its name is the same on any machine
    split: str | None = None
    label: str | None = None

    @property
    def format(self) -> str:
        return _FORMATS.get(_suffix(self.file.name), PLAIN)


@dataclass
class Listing:
    files: list[TextFile] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def listed(path: str | Mapping[str, str], workspace: Workspace, by_class: bool = True) -> Listing:
    """`path` is a file or a folder, or one for each split. Its folders may be `by_class`."""
    locations: Mapping[str, str] = {"": path} if isinstance(path, str) else path
    listing, found = Listing(), {}
    for split, location in locations.items():
        for name, file in _files_at(location, workspace, listing.skipped).items():
            found[f"{split}/{name}".lstrip("/")] = TextFile(file, split or None)
    if not (by_class and _by_class(found, listing)):
        listing.files = _by_split(found) if isinstance(path, str) else list(found.values())
    return listing


def _suffix(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition("/")[2].rpartition(".")[2]


def _files_at(location: str, workspace: Workspace, skipped: list[Skipped]) -> dict[str, File]:
    """By their names within the folder."""
    place, shown = place_of(location, workspace), redact(location).rstrip("/")
    if file := place.as_file():
        return {shown.rpartition("/")[2]: replace(file, name=shown)}
    files = {each.name: replace(each, name=f"{shown}/{each.name}") for each in place.walk()}
    names = sorted(n for n in files if not _ABOUT_THE_DATA.fullmatch(n.rpartition("/")[2]))
    known = [name for name in names if _suffix(name) in _FORMATS]
    # Beside other data, a .json file describes it. With no usual name, all may be text, as code is.
    chosen = [name for name in known if _suffix(name) != "json"] or known or names
    if not chosen:
        raise InputError(f"the folder {shown} has no files of text.")
    for name in sorted(files.keys() - set(chosen)):
        skipped.append(Skipped(files[name].name, "its name is not that of a file of texts"))
    return {name: files[name] for name in chosen}


def _by_class(found: dict[str, TextFile], listing: Listing) -> bool:
    """Fill `listing`, if most files are plain ones in the folders of two classes or more."""
    plain = [replace(each.file, name=name) for name, each in found.items() if each.format == PLAIN]
    arranged = layout.arrange(plain)
    classes = {each.label for each in arranged.examples}
    are_splits = divides(named := splits_of(classes, within=True)) and len(named) == len(classes)
    if len(classes) < 2 or are_splits or 2 * len(arranged.examples) <= len(found):
        return False
    examples = {e.path: e for e in arranged.examples if not _NO_CLASS.fullmatch(e.label)}
    if {each.split for each in found.values()} != {found[name].split for name in examples}:
        return False  # a path that was named for a split has no classes, and must not be lost
    for name, (file, split, _) in found.items():
        if example := examples.get(name):
            listing.files.append(TextFile(file, split or example.split, example.label))
        else:
            listing.skipped.append(Skipped(file.name, f"it is in no class's folder ({NO_LABELS})"))
    listing.warnings += arranged.warnings
    return True


def _by_split(found: dict[str, TextFile]) -> list[TextFile]:
    """By folders such as train/ and test/, or else by names such as train.csv and test.csv."""
    examples = [Example(name, "") for name in found]
    split_by_folder(examples)
    splits = [example.split for example in examples]
    stems = [name.rpartition("/")[2] for name in found]
    named = splits_of(stems, within=True)
    if not any(splits) and divides(named) and len(named) == len(set(stems)):
        splits = [named[stem] for stem in stems]
    return [each._replace(split=split) for each, split in zip(found.values(), splits, strict=True)]
