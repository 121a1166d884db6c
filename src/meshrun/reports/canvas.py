"""A Matplotlib figure that needs no display."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from meshrun.files import atomic


@contextmanager
def canvas(path: Path, width: float, height: float) -> Iterator[Figure]:
    # Names come from users, and a pair of dollar signs in one is not a formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
        yield figure
        with atomic(path) as draft:
            figure.savefig(draft)
