"""From the names of a folder's files to their splits and classes."""

import re
from collections.abc import Sequence

from meshrun.data.examples import Example, Listing, Skipped, split_named
from meshrun.data.storage.file import File
from meshrun.errors import InputError


def arrange(images: Sequence[File], group: str | None) -> Listing:
    """`<class>/*` or `<split>/<class>/*`, inside any folders that wrap it all."""
    paths = [file.name.split("/") for file in images]
    depth = 0
    while _is_wrapped([path[depth:] for path in paths if len(path) > depth]):
        depth += 1
    inner = [path[depth:] for path in paths]
    by_split = _has_splits(inner)
    listing, names = Listing(), []
    for file, path in zip(images, inner, strict=True):
        split = split_named(path[0]) if by_split and len(path) > 1 else None
        rest = path[by_split:]
        if len(rest) < 2:
            listing.ignored.append(Skipped(file.name, "it is in no class's folder"))
        elif by_split and not split:
            listing.ignored.append(Skipped(file.name, "it is in no split's folder"))
        else:
            listing.photos.append((Example(file.name, rest[0].strip() or rest[0], split), file))
            names.append("/".join(rest[1:]))
    if group:
        set_groups([example for example, _ in listing.photos], names, group)
    return listing


def set_groups(examples: Sequence[Example], names: Sequence[str], pattern: str) -> None:
    """An example's group is what `pattern` captures in its name, or else what it matches."""
    for example, name in zip(examples, names, strict=True):
        if found := re.search(pattern, name):
            example.group = "/".join(filter(None, found.groups())) or found[0]
    if examples and not any(example.group for example in examples):
        raise InputError(f"group: {pattern!r} matches no photo's name, such as {names[0]!r}.")


def _is_wrapped(paths: list[list[str]]) -> bool:
    """One folder, most of whose images lie in folders of their own. A cover may lie beside it."""
    inside = [path for path in paths if len(path) > 1]
    tops = {path[0] for path in inside}
    if len(tops) != 1 or 2 * sum(len(path) > 2 for path in inside) <= len(inside):
        return False
    return not split_named(*tops) or _has_splits([path[1:] for path in inside])


def _has_splits(paths: list[list[str]]) -> bool:
    """A class may be called `train` too. It holds photos, and a split holds classes."""
    tops = {path[0] for path in paths if len(path) > 1}
    for top in filter(split_named, tops):
        inside = [path for path in paths if path[0] == top and len(path) > 1]
        folders = {path[1] for path in inside if len(path) > 2}
        mostly_nested = 2 * sum(len(path) > 2 for path in inside) > len(inside)
        if mostly_nested and (len(folders) > 1 or all(map(split_named, tops))):
            return True
    return False
