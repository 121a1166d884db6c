"""Arrays in Keras's layout: x_train, y_train, x_test and y_test."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from meshrun.config.workspace import Workspace
from meshrun.data.images.arrays import opened
from meshrun.data.images.decoding import content_of, from_array
from meshrun.data.images.examples import Collection, Example
from meshrun.data.images.photos import Form
from meshrun.data.sources.own import Own, Text, classes_of
from meshrun.data.sources.source import Profile
from meshrun.data.storage.file import File
from meshrun.data.storage.identities import identities
from meshrun.data.storage.places import place_of
from meshrun.errors import InputError
from meshrun.formats.prepared import check_room


class Npz(Own):
    path: Text

    def _file(self, workspace: Workspace) -> File:
        if not (file := (place := place_of(self.path, workspace)).as_file()):
            raise InputError(f"{place} is a folder. Name the .npz file in it.")
        return file

    def signature(self, workspace: Workspace) -> str:
        return identities([self._file(workspace)], workspace)[0]

    def profile(self, workspace: Workspace) -> Profile:
        with opened(self._file(workspace), workspace) as parts:
            classes = classes_of([Example("", label) for part in parts for label in part.labels])
            return Profile(self.form(parts[0].shape).shape, len(classes), None)

    @contextmanager
    def collect(
        self, workspace: Workspace, *, fresh: bool = False, form: Form | None = None
    ) -> Iterator[Collection]:
        signature = self.signature(workspace)
        with opened(self._file(workspace), workspace) as parts:
            shape, resize = form or self.form(parts[0].shape)
            check_room(workspace.root, sum(len(part.labels) for part in parts), shape, copies=2)
            examples = [
                Example(
                    f"{part.name}[{row}]",
                    label,
                    part.split,
                    content=content_of(part.image(row)),
                    key=f"{number} {row}",
                )
                for number, part in enumerate(parts)
                for row, label in enumerate(part.labels)
            ]

            def pixels(example: Example) -> NDArray[np.uint8]:
                number, row = map(int, example.key.split())
                return from_array(parts[number].image(row), shape, resize)

            yield Collection(shape, examples, pixels, signature)
