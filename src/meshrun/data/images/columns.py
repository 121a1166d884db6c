"""Which of a table's columns hold the paths, the labels, the splits and the groups."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

from meshrun.data.images.cells import Row
from meshrun.data.images.examples import split_named
from meshrun.data.images.split_names import divides, plain_split, split_within, splits_of
from meshrun.data.storage.file import has_image_suffix
from meshrun.errors import InputError, some

Named = Mapping[str, str | None]  # the user's heading for a role: path, label, split or group
# The headings that each column may have, the likeliest first.
_HEADINGS = {
    "path": "path filepath imagepath filename file image photo imagename imagefile imageid",
    "label": "label class classname category labels target",
    "split": "split",
    "group": "group",
}
# These count only where no column has a heading from above, or the names of image files.
_IDS = ("fname", "filenames", "images", "img", "imgid", "imgname", "idcode", "id", "name")
_SPLIT_HEADING = re.compile(r"(data)?set|subset|usage|partition|.*split.*|(k|cv)?fold(id)?")
_TRUE = re.compile(r"true|yes|1([.,]0+)?(e\+0+)?", re.IGNORECASE)
_FALSE = re.compile(r"false|no|0([.,]0+)?(e\+0+)?", re.IGNORECASE)


def usual_roles(headings: Sequence[str], named: Named) -> dict[str, int]:
    """The columns that their headings alone give a role."""
    normal, columns = list(map(normalised, headings)), {}
    for role, usual in _HEADINGS.items():
        wanted = [normalised(own)] if (own := named.get(role)) else usual.split()
        if found := next((name for name in wanted if name in normal), None):
            columns[role] = normal.index(found)
    return columns


def path_column(headings: Sequence[str], first: Sequence[str], named: Named) -> int | None:
    """`first` is the row below the headings."""
    if (at := usual_roles(headings, named).get("path")) is not None or named.get("path"):
        return at
    files = [at for at, cell in enumerate(first[: len(headings)]) if has_image_suffix(cell)]
    normal = list(map(normalised, headings))
    return next(iter(files or [normal.index(name) for name in _IDS if name in normal]), None)


def cell(cells: Sequence[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""


class Columns:
    """It gives further columns a role by what they hold."""

    def __init__(
        self, headings: list[str], body: list[Row], roles: dict[str, int], named: Named
    ) -> None:
        self.roles, self.warnings = dict(roles), list[str]()
        self._headings, self._body = headings, body
        normal = list(map(normalised, headings))
        for at in roles.values() if headings else ():
            if normal[at] and normal.count(normal[at]) > 1:
                raise InputError(f"it has two columns {headings[at]!r}. Rename one.")
        # What the columns without a role hold. Of each, enough values to tell what kind it is.
        self._free = {at: Counter[str]() for at in range(len(headings)) if at not in roles.values()}
        for _, cells in body:
            for at, value in enumerate(cells):
                if value and (seen := self._free.get(at)) is not None:
                    seen[value if len(seen) < 10_000 or value in seen else "…"] += 1
        self._free = {at: seen for at, seen in self._free.items() if seen}
        self._flags: dict[int, str] = {}  # columns of true and false, with the split of the true
        self._one_hot: list[int] = []
        self._find_split(named)
        if "label" not in self.roles:
            self._find_label(named)

    def row(self, line: int, cells: Sequence[str]) -> dict[str, str]:
        row = {role: cell(cells, at) for role, at in self.roles.items()}
        if self._flags:
            row["split"] = self._flagged_split(cells)
        if self._one_hot:
            hot = [self._headings[at] for at in self._one_hot if _flag(cell(cells, at))]
            if len(hot) > 1:
                raise InputError(
                    f"line {line} marks the classes {some(hot)}, and a photo can have only one. "
                    "To learn one of these columns, name it with label_column."
                )
            row["label"] = "".join(hot)
        # A spreadsheet's cell may be broken into lines.
        row["label"] = re.sub(r" ?\n\s*", " ", row["label"])
        return row

    def _flagged_split(self, cells: Sequence[str]) -> str:
        flags = {split: _flag(cell(cells, at)) for at, split in self._flags.items()}
        if marked := [split for split, flag in flags.items() if flag]:
            return marked[0]
        return "" if False not in flags.values() else "test" if "train" in flags else "train"

    def _find_split(self, named: Named) -> None:
        if (at := self.roles.get("split")) is not None and self._headings:
            values = {cell(cells, at) for _, cells in self._body}
            if (split := split_within(self._headings[at])) and _are_flags(values - {""}):
                self._flags[at] = split
        elif not named.get("split"):
            shares = {at: self._share_of_splits(at) for at in self._free}
            if shares and shares[best := max(shares, key=shares.__getitem__)] > 0.5:
                self.roles["split"] = best  # whatever its heading
            else:
                self._flags = {at: split for at in self._free if (split := self._marks(at))}
        for at in [self.roles.get("split", -1), *self._flags]:
            self._free.pop(at, None)
        for at in [at for at in self._free if self._may_be_split(at)]:
            held = some([value[:20] for value in self._free.pop(at)])
            if "split" not in self.roles and not self._flags:
                self.warnings.append(
                    f"The column {self._headings[at]!r} looks like a split, and is not used: it "
                    f"has {held}. Write train, validation and test in it, or, to keep each "
                    "value's photos together, name it under `group`."
                )

    def _share_of_splits(self, at: int) -> float:
        """Ids such as `train_1` are too many to be splits, and a lone `test_images` is a folder."""
        seen = self._free[at]
        if all(map(split_named, seen)):
            return 1
        splits = splits_of(seen) if len(seen) <= 10 else {}
        return sum(seen[value] for value in splits) / seen.total() if divides(splits) else 0

    def _marks(self, at: int) -> str | None:
        """The split of fastai's `is_valid`, and its like. A bare `train` may be a class."""
        heading, seen = self._headings[at], self._free[at]
        split = plain_split(heading[2:]) if heading.lower().startswith("is") else None
        if not split or not _are_flags(set(seen)):
            return None
        marked = sum(count for value, count in seen.items() if _flag(value))
        # Where most rows are "valid", it more likely says that they were checked.
        return split if 0 < marked <= len(self._body) * (1 if split == "train" else 0.5) else None

    def _may_be_split(self, at: int) -> bool:
        heading = self._headings[at]
        if _SPLIT_HEADING.fullmatch(normalised(heading)):
            return True
        is_class = "label" not in self.roles and not heading.lower().startswith("is")
        return bool(split_within(heading)) and _are_flags(set(self._free[at])) and not is_class

    def _find_label(self, named: Named) -> None:
        # pandas writes its index in a column with no heading.
        free = [at for at in self._free if not re.fullmatch(r"(Unnamed: \d+)?", self._headings[at])]
        marks = [at for at in free if _are_flags(set(self._free[at]))]
        names = [self._headings[at][:40] for at in free]
        if named.get("label"):
            raise InputError(
                f"it has no column {named['label']!r} for label_column, but {some(names, 8)}."
            )
        self._check_nearly_one_hot(free)
        if len(marks) > 1 and (marks == free or self._are_one_hot(marks)):
            self._one_hot = marks
            if marks != free:
                self._guessed([self._headings[at] for at in marks])
        elif len(free) == 1 and 2 * len(self._free[free[0]]) <= len(self._body):
            self.roles["label"] = free[0]
            self._guessed(names)
        elif not free:
            raise NoLabelsError("it has no column of labels. Name the table that has them.")
        else:
            raise NoLabelsError(
                f"it has no column 'label'. Name one with label_column, among {some(names, 8)}."
            )

    def _check_nearly_one_hot(self, free: list[int]) -> None:
        def is_nearly(seen: Counter[str]) -> bool:
            return sum(n for value, n in seen.items() if _flag(value) is None) < 0.1 * seen.total()

        if len(free) > 1 and all(is_nearly(self._free[at]) for at in free):
            for line, cells in self._body:
                for at in (at for at in free if cell(cells, at) and _flag(cells[at]) is None):
                    raise InputError(
                        f"line {line} has {cells[at][:40]!r} under {self._headings[at][:40]!r}, "
                        "where a column for each class should have 0 or 1."
                    )

    def _are_one_hot(self, marks: list[int]) -> bool:
        return all(sum(bool(_flag(cell(row, at))) for at in marks) == 1 for _, row in self._body)

    def _guessed(self, headings: list[str]) -> None:
        self.warnings.append(
            f"No column is called 'label', so the labels are taken from {some(headings)}. "
            "The key label_column names another."
        )


class NoLabelsError(InputError):
    """The table lists photos, and gives them no class."""


@lru_cache(maxsize=64)
def _flag(value: str) -> bool | None:
    return True if _TRUE.fullmatch(value) else False if _FALSE.fullmatch(value) else None


def _are_flags(values: set[str]) -> bool:
    return all(_flag(value) is not None for value in values)


def normalised(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading).casefold()
