"""The failures that meshrun explains to the user, each with its exit status."""

import difflib
import signal
from collections.abc import Iterable, Sequence


class MeshrunError(Exception):
    """The work failed. The message is complete: no traceback is needed to act on it."""

    exit_status = 1


class InputError(MeshrunError):
    """Bad input or configuration. The message names the file, key or value, and the remedy."""

    exit_status = 2


class TransientError(MeshrunError):
    """A failure that a retry may avoid, such as a dropped connection."""


class DivergedError(MeshrunError):
    """Training gave a loss or a gradient that is not finite."""


class DiskFullError(MeshrunError):
    """There was no room to write."""


class Terminated(BaseException):
    """A signal asked the process to end; it unwinds as Ctrl-C does."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, with the nearest one and all the choices."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:200].lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Choose from: {', '.join(choices)}." if choices else " There are none."
    return f"unknown {kind} {name!r:.200}.{hint}{listing}"


def some(names: Sequence[str], most: int = 3) -> str:
    """The first `most` names, quoted, and how many are left out."""
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(map(repr, names[:most])) + more
