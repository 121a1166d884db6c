"""A traced module in a file: an .npz archive of its tensors, and of a description in JSON."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

FORMAT = 2  # of a model of text. One of images is still written as 1, which every release reads
_DESCRIPTION = "meshrun:description"  # no path of a tensor has a colon


class ModuleFile:
    """A tensor is read when it is asked for. This loads no framework."""

    def __init__(self, path: Path | str) -> None:
        self.tensors: Mapping[str, NDArray[Any]] = np.load(path)
        self.description: dict[str, Any] = json.loads(self.tensors[_DESCRIPTION].tobytes())
        self.paths = [name for name in self.tensors if name != _DESCRIPTION]

    def graphs_by_length(self) -> dict[int, Any]:
        """The pairs of graphs of a model of text, from the shortest rows. Empty for images."""
        if not (text := self.description.get("text")):
            return {}
        shorter = {int(length): pair for length, pair in self.description["shorter"].items()}
        return dict(sorted(shorter.items())) | {text["context"]: self.description["graphs"]}

    @property
    def is_language_model(self) -> bool:
        return (
            "text" in self.description and self.description["text"]["objective"] != "classification"
        )


def write(path: Path, description: Mapping[str, Any], tensors: Mapping[str, NDArray[Any]]) -> None:
    text = json.dumps({**description, "version": FORMAT if "text" in description else 1}).encode()
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would hold all tensors at once
        for name in (_DESCRIPTION, *tensors):
            array = np.frombuffer(text, np.uint8) if name == _DESCRIPTION else tensors[name]
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)
