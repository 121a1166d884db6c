"""Which columns of a table hold the texts, the labels and the splits."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from meshrun.data.images.cells import clean
from meshrun.data.images.columns import normalised
from meshrun.errors import InputError, some

# The headings that each column may have, the likeliest first.
_HEADINGS = {
    "text": ["text", "sentence", "content", "document", "body", "review", "message"],
    "label": ["label", "labels"],
    "split": ["split"],
}


class Rows(NamedTuple):
    """Some rows of a table."""

    lines: Sequence[int]  # in Parquet, the rows' numbers
    cells: dict[str, Sequence[Any]]  # by their column's role


class Columns(NamedTuple):
    """The user's heading for each role."""

    text: str | None = None
    label: str | Literal[False] | None = None  # False: the texts have none, whatever is there
    split: str | None = None

    def among(self, headings: Sequence[str]) -> dict[str, int]:
        """The place of each that is there. A column that the user named has no other role."""
        normal, roles = [normalised(clean(each)) for each in headings], {}
        for role, own in zip(self._fields, self, strict=True):
            wanted = [normalised(own)] if own else _HEADINGS[role] * (own is None)
            if own and own in headings:
                roles[role] = headings.index(own)
            elif found := next((name for name in wanted if name in normal), None):
                roles[role] = normal.index(found)
        named = {at for role, at in roles.items() if getattr(self, role)}
        return {role: at for role, at in roles.items() if getattr(self, role) or at not in named}

    def required(self, headings: Sequence[str], place: str) -> dict[str, int]:
        roles = self.among(headings)
        for role, own in zip(self._fields, self, strict=True):
            if role not in roles and (own or role == "text"):
                has = some([each[:40] for each in headings if each], 8) or "none"
                raise InputError(
                    f"{place}: there is no column {own or role!r}. It has {has}. "
                    f"Name the right one with {role}_column."
                )
        for at in roles.values():
            if headings.count(headings[at]) > 1:
                raise InputError(f"{place}: there are two columns {headings[at]!r}. Rename one.")
        return roles
