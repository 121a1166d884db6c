"""The texts that a user gives to a trained model."""

import mimetypes
from collections.abc import Iterator
from pathlib import Path

from meshrun.data.storage.places import place_of
from meshrun.data.text.listing import PLAIN, Listing, listed
from meshrun.data.text.reading import documents
from meshrun.errors import InputError
from meshrun.progress import log
from meshrun.runs.saved_model import SavedModel


def texts_in(path: str, text_column: str | None, trained: SavedModel) -> Iterator[str]:
    """A plain file that is named has a text on each line. One that is found in a folder is one."""
    workspace = trained.workspace
    location = path if "://" in path else str(Path(path).absolute())
    refuse_photos(listing := listed(location, workspace, by_class=False))
    is_file = place_of(location, workspace).as_file()
    if is_file and listing.files[0].format == PLAIN and not text_column:
        lines = (line for each in documents(location, workspace) for line in each.text.split("\n"))
        return filter(str.strip, lines)
    column = text_column or trained.card["recipe"].get("text_column")
    return (each.text for each in documents(location, workspace, column, False))


def refuse_photos(listing: Listing) -> None:
    for name in (each.file.name for each in listing.files):
        if (mimetypes.guess_type(name)[0] or "").startswith("image/"):
            raise InputError(f"{name} is a photo, and this model takes text.")


def warn_of_cut_short(count: int, total: int, trained: SavedModel) -> None:
    if count:
        log.warning(
            "Texts that were cut short for the model's context of %s: %s of %s.",
            *(f"{number:,}" for number in (trained.task.context, count, total)),
        )
