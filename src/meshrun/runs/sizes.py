"""How many bytes files take. No symbolic link is followed, and hard links count once.

It imports only the standard library, since it is also run as a script.
"""

import os
import stat
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def folder_size(folder: Path | str) -> int:
    """Quicker than `size_of`, for a folder in which no two files are links to one another."""
    files: list[os.stat_result] = []
    _collect(f"{folder}/.", None, files)  # the folder itself may be a link
    return sum(facts.st_size for facts in files)


def size_of(paths: Iterable[Path]) -> int:
    return _total(paths, only_unshared=False)


def freed_by(paths: Iterable[Path]) -> int:
    """What removing them gives back: nothing for a file that has a hard link elsewhere."""
    return _total(paths, only_unshared=True)


def _total(paths: Iterable[Path], *, only_unshared: bool) -> int:
    files: list[os.stat_result] = []
    for path in set(paths):
        with suppress(OSError):
            if stat.S_ISDIR((facts := path.lstat()).st_mode):
                _collect(str(path), None, files)
            else:
                files.append(facts)
    total, links = 0, Counter[tuple[int, int]]()
    for facts in files:
        if facts.st_nlink > 1:
            file = facts.st_dev, facts.st_ino
            links[file] += 1
            if links[file] != (facts.st_nlink if only_unshared else 1):
                continue
        total += facts.st_size
    return total


def _collect(name: str, parent: int | None, files: list[os.stat_result]) -> None:
    """By descriptor, since the kernel takes twice as long to look whole paths up."""
    try:
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except OSError:  # it has just gone, or may not be read
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    _collect(entry.name, folder, files)
                    continue
                try:
                    files.append(entry.stat(follow_symlinks=False))
                except OSError:
                    continue
    finally:
        os.close(folder)


if __name__ == "__main__":  # the size of each folder that is named on stdin, with NULs between
    print(*map(folder_size, os.fsdecode(sys.stdin.buffer.read()).split("\0")))
