"""`dvc add` for prepared data, without DVC's two seconds of starting and of hashing it again."""

import json
import re
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

from meshrun.config import yaml_text
from meshrun.data.prepared import PreparedData
from meshrun.files import atomic, link_or_copy

_FIELDS = {"path", "hash", "md5", "size", "nfiles"}


def add(root: Path, data: PreparedData, pointer: Path) -> bool:
    """False, with nothing done, where a setting or a note of the user's needs DVC itself."""
    if not _is_plain(root, data.folder, pointer):
        return False
    # The objects are left writable, so DVC checks their hashes before it trusts them.
    listing = data.dvc_listing
    for entry in listing:
        with _object(root, entry["md5"]) as draft:
            link_or_copy(data.folder / entry["relpath"], draft)
    with _object(root, data.dvc_hash) as draft:
        draft.write_text(json.dumps(listing))
    size = sum((data.folder / entry["relpath"]).stat().st_size for entry in listing)
    with atomic(pointer) as draft:
        draft.write_text(
            f"outs:\n- path: '{data.folder.name}'\n  hash: md5\n  md5: {data.dvc_hash}\n"
            f"  size: {size}\n  nfiles: {len(listing)}\n"
        )
    return True


def _is_plain(root: Path, folder: Path, pointer: Path) -> bool:
    from dvc.config import Config

    shared = (Path(Config.get_dir(level), "config") for level in Config.SYSTEM_LEVELS)
    for file in filter(Path.exists, [root / ".dvc/config", root / ".dvc/config.local", *shared]):
        if re.search(rb"(?i)\[\W*cache|autostage", file.read_bytes()):
            return False
    if pointer.exists():
        entry = yaml_text.read(pointer)
        only_outs = isinstance(entry, dict) and entry.keys() == {"outs"}
        if not only_outs or entry["outs"][0].keys() - _FIELDS or b"#" in pointer.read_bytes():
            return False
    ignored = subprocess.run(["git", "check-ignore", folder], cwd=root, capture_output=True)
    return ignored.returncode == 0


def _object(root: Path, digest: str) -> AbstractContextManager[Path]:
    return atomic(root / ".dvc/cache/files/md5" / digest[:2] / digest[2:])
