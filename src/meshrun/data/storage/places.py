"""The place that a `path` names."""

import re
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from meshrun.config.workspace import Workspace
from meshrun.data.storage.local import LocalPlace
from meshrun.data.storage.remote import RemotePlace

Place = LocalPlace | RemotePlace


def place_of(location: str, workspace: Workspace) -> Place:
    if location.startswith("file://"):
        return LocalPlace(Path(url2pathname(urlsplit(location).path)))
    if re.match(r"[A-Za-z][\w+.-]+://", location):
        return RemotePlace.at(location)
    return LocalPlace(workspace.locate(location))
