"""A user's files, wherever they are: in a folder, an archive or a bucket."""

from meshrun.config.workspace import Workspace
from meshrun.data.storage.archives import unpacked
from meshrun.data.storage.file import File
from meshrun.data.storage.places import place_of


def files_at(location: str, workspace: Workspace, *, fresh: bool = False) -> list[File]:
    """All but the junk under a folder or in an archive, by name. `fresh` unpacks it again."""
    place = place_of(location, workspace)
    archive = place.as_file()
    files = unpacked(archive, workspace, fresh=fresh) if archive else place.walk()
    return sorted(files, key=lambda file: file.name)
