"""A prepared data set: uint8 images and int32 labels as .npy files, and a manifest."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.errors import InputError
from meshrun.files import read_json

FORMAT = 1
MANIFEST = "manifest.json"


class Split(NamedTuple):
    images: NDArray[np.uint8]
    labels: NDArray[np.int32]


def checksums(path: Path) -> dict[str, str]:
    """SHA-256 for meshrun, and MD5 for DVC, from one reading."""
    digests = {name: hashlib.new(name, usedforsecurity=False) for name in ("sha256", "md5")}
    with path.open("rb") as stream:
        while chunk := stream.read(2**20):
            for digest in digests.values():
                digest.update(chunk)
    return {name: digest.hexdigest() for name, digest in digests.items()}


def seal(contents: dict[str, Any]) -> dict[str, Any]:
    """The manifest for `contents`. Its fingerprint covers them all, so an edit to it shows too."""
    sealed = {key: value for key, value in contents.items() if key not in ("recipe", "fingerprint")}
    fingerprint = hashlib.sha256(json.dumps(sealed, sort_keys=True).encode()).hexdigest()
    return contents | {"fingerprint": fingerprint}


@dataclass(frozen=True)
class PreparedData:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "PreparedData":
        manifest = read_json(folder / MANIFEST, FORMAT)
        if seal(manifest) != manifest:
            raise InputError(f"{folder / MANIFEST} is altered: its fingerprint is wrong.")
        return cls(folder, manifest)

    @property
    def classes(self) -> list[str]:
        return list(self.manifest["classes"])

    @property
    def image_shape(self) -> list[int]:
        return list(self.manifest["image_shape"])

    @property
    def fingerprint(self) -> str:
        return str(self.manifest["fingerprint"])

    @property
    def dvc_hash(self) -> str:
        """The hash that DVC gives this folder, as dvc.lock shows it."""
        files = self.manifest["files"] | {MANIFEST: checksums(self.folder / MANIFEST)}
        listing = [{"md5": files[name]["md5"], "relpath": name} for name in sorted(files)]
        return hashlib.md5(json.dumps(listing).encode(), usedforsecurity=False).hexdigest() + ".dir"

    def split(self, name: str) -> Split:
        """Memory-mapped: only the rows that are used are read."""
        images, labels = (
            np.load(self.folder / f"{name}-{part}.npy", mmap_mode="r") for part in Split._fields
        )
        return Split(images, labels)

    def verify(self) -> None:
        for name, expected in self.manifest["files"].items():
            path = self.folder / name
            if not path.is_file():
                raise InputError(f"{path} is missing.")
            with path.open("rb") as stream:
                if hashlib.file_digest(stream, "sha256").hexdigest() != expected["sha256"]:
                    raise InputError(f"{path} is truncated or altered: its checksum is wrong.")

    def to_json(self) -> dict[str, Any]:
        shown = ("classes", "image_shape", "splits", "skipped", "fingerprint")
        return {key: self.manifest[key] for key in shown} | {
            "dvc_hash": self.dvc_hash,
            "path": str(self.folder),
        }

    def __str__(self) -> str:
        splits = ", ".join(f"{count:,} {name}" for name, count in self.manifest["splits"].items())
        return f"{splits}; {len(self.classes)} classes; fingerprint {self.fingerprint[:12]}"
