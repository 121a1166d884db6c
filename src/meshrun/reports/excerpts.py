"""Users' texts in a report: shortened, and unable to control whatever shows them."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshrun.files import atomic, write_json
from meshrun.formats.document import FORMAT

LONGEST = 400  # characters
# Control characters but the tab and the line break, and those that turn the direction of writing.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def shortened(text: str, longest: int = LONGEST) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def visible(text: str) -> str:
    """With escapes in place of control characters. Its lines stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    """A user's text must neither break a line nor control the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def write_excerpts(
    folder: Path,
    name: str,
    document: Mapping[str, Any],
    title: str,
    blocks: Iterable[tuple[str, str]],
) -> Sequence[str]:
    """Write `name`.json, and `name`.txt with each text indented under its caption.

    Not a picture, which would need a font for every script. Returns the files' names.
    """
    files = [f"{name}.json", f"{name}.txt"]
    write_json(folder / files[0], {"version": FORMAT, **document})
    parts = (
        f"{printable(caption)}\n{textwrap.indent(visible(text), '    ')}"
        for caption, text in blocks
    )
    with atomic(folder / files[1]) as draft:
        draft.write_text("\n\n".join([title, *parts]) + "\n", encoding="utf-8")
    return files
