"""Tiny Shakespeare: 1,115,394 characters of the plays, compiled by Andrej Karpathy for char-rnn."""

from pathlib import Path

from meshrun.config.workspace import Workspace
from meshrun.data.download import RemoteFile, fetch
from meshrun.data.sources.source import Share
from meshrun.data.sources.text import TextSource
from meshrun.data.storage.local import LocalFile
from meshrun.data.text.columns import Columns
from meshrun.data.text.listing import Listing, TextFile
from meshrun.data.text.writing import Described, write_listing
from meshrun.formats.prepared import PreparedData

FILE = RemoteFile(
    "input.txt", 1_115_394, "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
)
MIRRORS = [
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare",
    "https://cdn.jsdelivr.net/gh/karpathy/char-rnn@master/data/tinyshakespeare",
]


class Shakespeare(TextSource):
    validation: Share = 0.02

    def download(self, workspace: Workspace) -> None:
        self._file(workspace)

    def write(self, workspace: Workspace, folder: Path, earlier: PreparedData | None) -> Described:
        listing = Listing([TextFile(LocalFile.at(self._file(workspace), FILE.name))])
        return write_listing(listing, Columns(), self.shares, workspace, folder, earlier)

    def _file(self, workspace: Workspace) -> Path:
        return fetch(self.source, FILE, MIRRORS, workspace.state("downloads"))
