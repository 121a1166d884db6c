"""A prepared data set: uint8 images, text or token ids, any int32 labels, and a manifest.

In version 1 each array is one file. In version 2 it may be in pieces, and the manifest also has:
`pieces`, the rows in each; `arrays`, the checksums that the arrays would have as whole files;
`origin`, the SHA-256 of origin.json; and `checksum`, which covers all the rest.

Version 3 is for text and tokens alone, so that a release which knows only images refuses them. It
adds `kind` and `is_one_text`, with `alphabet` for text and `largest_id` for tokens.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from meshrun.errors import InputError
from meshrun.files import json_sha256, read_json, sha256_of
from meshrun.formats.pieces import PiecedArray, piece_names
from meshrun.formats.texts import Texts, text_piece_name
from meshrun.progress import size

FORMAT, TEXT_FORMAT = 2, 3
ORIGIN_FORMAT = 1
MANIFEST = "manifest.json"
ORIGIN = "origin.json"
DIGESTS = ("sha256", "md5")
_FINGERPRINTED = ("classes", "image_shape", "splits", "skipped")

# So that asking for a split many times maps its pieces once.
_in_use: WeakValueDictionary[tuple[object, str], PiecedArray] = WeakValueDictionary()


class Split(NamedTuple):
    images: NDArray[np.uint8]  # or a PiecedArray, which acts as one
    labels: NDArray[np.int32]


def checksums(chunks: Iterable[bytes]) -> dict[str, str]:
    """SHA-256 for meshrun, and MD5 for DVC, from one reading."""
    digests = {name: hashlib.new(name, usedforsecurity=False) for name in DIGESTS}
    for chunk in chunks:
        for digest in digests.values():
            digest.update(chunk)
    return {name: digest.hexdigest() for name, digest in digests.items()}


def digest_of(path: Path, kind: str) -> str:
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.new(kind, usedforsecurity=False))
    return digest.hexdigest()


def check_room(root: Path, images: int, shape: Sequence[int], copies: int) -> None:
    check_free(
        root, copies * images * math.prod(shape), "Make room, or use fewer or smaller images."
    )


def check_free(root: Path, needed: int, remedy: str) -> None:
    if needed > (free := shutil.disk_usage(root).free):
        raise InputError(
            f"it needs {size(needed)} with the caches' copies, and the disk has {size(free)} free. "
            f"{remedy}"
        )


def seal(contents: dict[str, Any]) -> dict[str, Any]:
    """The manifest for `contents`, with the hashes that show an edit to it.

    The fingerprint is that of the same examples in version 1, however they are stored.
    """
    if contents["version"] == 1:
        return contents | {"fingerprint": _hash_without(contents, "recipe", "fingerprint")}
    whole = {key: contents.get(key) for key in _FINGERPRINTED}
    whole |= {"version": 1, "files": contents.get("arrays")}
    whole |= {key: contents[key] for key in ("kind", "is_one_text") if key in contents}
    sealed = contents | {"fingerprint": json_sha256(whole)}
    return sealed | {"checksum": _hash_without(sealed, "checksum")}


def _hash_without(document: dict[str, Any], *keys: str) -> str:
    return json_sha256({key: value for key, value in document.items() if key not in keys})


def _check(path: Path, sha256: str) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing.")
    if sha256_of(path) != sha256:
        raise InputError(f"{path} is truncated or altered: its checksum is wrong.")


@dataclass(frozen=True)
class PreparedData:
    folder: Path
    manifest: dict[str, Any]
    decoded: int = field(default=0, compare=False)  # photos that were decoded just now, to make it

    @classmethod
    def open(cls, folder: Path) -> "PreparedData":
        manifest = read_json(folder / MANIFEST, TEXT_FORMAT)
        if seal(manifest) != manifest:
            raise InputError(f"{folder / MANIFEST} is altered: its fingerprint is wrong.")
        return cls(folder, manifest)

    @property
    def kind(self) -> str:
        """`images`, `text` or `tokens`."""
        return str(self.manifest.get("kind", "images"))

    @property
    def is_one_text(self) -> bool:
        """Whether each split is one unbroken text, so that no end token belongs in it."""
        return bool(self.manifest.get("is_one_text"))

    @property
    def alphabet(self) -> str:
        """The distinct characters of all splits, sorted."""
        return str(self.manifest.get("alphabet", ""))

    @property
    def classes(self) -> list[str]:
        return list(self.manifest["classes"])

    @property
    def image_shape(self) -> list[int]:
        return list(self.manifest["image_shape"])

    @property
    def fingerprint(self) -> str:
        return str(self.manifest["fingerprint"])

    @cached_property
    def origin(self) -> dict[str, Any]:
        """Which files the examples came from, and any warnings. Built-in sources have none."""
        path = self.folder / ORIGIN
        if expected := self.manifest.get("origin"):
            _check(path, expected)
        return read_json(path, ORIGIN_FORMAT) if path.exists() else {}

    @property
    def dvc_listing(self) -> list[dict[str, str]]:
        """The files, as DVC lists a folder."""
        documents = [name for name in (MANIFEST, ORIGIN) if (self.folder / name).exists()]
        files = self.manifest["files"] | {
            name: checksums([(self.folder / name).read_bytes()]) for name in documents
        }
        return [{"md5": files[name]["md5"], "relpath": name} for name in sorted(files)]

    @property
    def dvc_hash(self) -> str:
        """The hash that DVC gives this folder, as dvc.lock shows it."""
        listing = json.dumps(self.dvc_listing).encode()
        return hashlib.md5(listing, usedforsecurity=False).hexdigest() + ".dir"

    def class_counts(self) -> dict[str, dict[str, int]]:
        """For each split, the examples of each class."""
        if not self.classes:
            return {name: {} for name in self.manifest["splits"]}
        counts = {
            name: np.bincount(self.labels(name), minlength=len(self.classes)).tolist()
            for name in self.manifest["splits"]
        }
        return {name: dict(zip(self.classes, each, strict=True)) for name, each in counts.items()}

    def split(self, name: str) -> Split:
        """Memory-mapped: only the rows that are used are read."""
        return Split(*(self._array(f"{name}-{part}") for part in Split._fields))

    def labels(self, split: str) -> NDArray[np.int32]:
        """Indices into `classes`. Text without classes has none."""
        return self._array(f"{split}-labels")

    def texts(self, split: str) -> Texts:
        pieces = self.manifest["pieces"][f"{split}-text"]
        paths = [self.folder / text_piece_name(split, at) for at in range(len(pieces["bytes"]))]
        return Texts(paths, pieces["bytes"], pieces["ends"])

    def ids(self, split: str) -> NDArray[np.integer]:
        """Memory-mapped, as uint16 if every id fits, and else as int32."""
        return self._array(f"{split}-ids")

    @cached_property
    def _identity(self) -> object:
        return object()

    def _array(self, name: str) -> NDArray[Any]:
        if not (rows := self.manifest.get("pieces", {}).get(name)):
            return cast(NDArray[Any], np.load(self.folder / f"{name}.npy", mmap_mode="r"))
        key = (self._identity, name)
        if (array := _in_use.get(key)) is None:
            paths = [self.folder / piece for piece in piece_names(name, len(rows))]
            array = _in_use[key] = PiecedArray(paths, rows, np.uint8, self.image_shape)
        return cast(NDArray[Any], array)

    def fields(self, name: str) -> dict[str, NDArray[Any]]:
        """A split as training sees any data: named arrays, with one row an example."""
        return self.split(name)._asdict()

    def verify(self) -> None:
        for name, expected in self.manifest["files"].items():
            _check(self.folder / name, expected["sha256"])
        if expected := self.manifest.get("origin"):
            _check(self.folder / ORIGIN, expected)

    def to_json(self) -> dict[str, Any]:
        shown = ("classes", "image_shape", "splits", "fingerprint")
        return {key: self.manifest[key] for key in shown} | {
            "skipped": self.origin.get("skipped", []),
            "duplicates": self.origin.get("duplicates", []),
            "dvc_hash": self.dvc_hash,
            "path": str(self.folder),
            **self._about_text(),
        }

    def _about_text(self) -> dict[str, Any]:
        if self.kind == "images":
            return {}
        about = {"kind": self.kind, "is_one_text": self.is_one_text}
        if self.kind == "tokens":
            return about | {"largest_id": self.manifest["largest_id"]}
        sizes = {split: self.texts(split).nbytes for split in self.manifest["splits"]}
        return about | {"bytes": sizes, "also_in_train": self.origin["also_in_train"]}

    def __str__(self) -> str:
        amounts = {name: f"{count:,}" for name, count in self.manifest["splits"].items()}
        what = f"{len(self.classes)} classes"
        if self.kind == "tokens":
            what = f"token ids up to {max(self.manifest['largest_id'].values()):,}"
        elif self.is_one_text:
            amounts = {name: size(self.texts(name).nbytes) for name in amounts}
            what = f"one text of {len(self.alphabet):,} different characters"
        elif self.kind == "text":
            what = f"texts in {what}" if self.classes else "texts without labels"
        splits = ", ".join(f"{amount} {name}" for name, amount in amounts.items())
        return f"{splits}; {what}; fingerprint {self.fingerprint[:12]}"
