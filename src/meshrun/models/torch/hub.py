"""A published model's or tokenizer's files: in a folder, or on the Hugging Face Hub at one commit.

timm and transformers are only ever given the folder, because they take an outage of the Hub for a
file's absence, and would then try a pickle.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors

from meshrun.errors import InputError, MeshrunError, TransientError
from meshrun.privacy import redact

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_MODEL = "model.id"
_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Published(NamedTuple):
    name: str
    folder: Path
    commit: str | None = None  # None for a folder of the user's
    key: str = _MODEL  # the key of params.yaml that names it, for messages

    def find(self, *names: str) -> Path | None:
        """One of these files, downloaded if none is here yet; None if the model has none."""
        for name in names:
            if (self.folder / name).is_file():
                return self.folder / name
        for name in names if self.commit else ():
            if file := _download(self.name, name, self.commit, self.key):
                return file
        return None

    def weights(self, *names: str) -> Path:
        if not (file := self.find(*names)):
            raise _without_weights(self.name, names[0])
        return file

    def read(self, name: str) -> dict[str, Any]:
        try:
            document = json.loads((self.folder / name).read_bytes())
        except ValueError as error:
            raise InputError(f"model.id: the {name} of {self.name} is damaged: {error}.") from None
        if not isinstance(document, dict):
            raise InputError(f"model.id: the {name} of {self.name} should hold a map.")
        return document


def folder_of(name: str) -> Path | None:
    path = Path(os.path.expanduser(name.removeprefix("local-dir:")))  # noqa: PTH111 - never raises
    return path if os.path.isdir(path) else None  # noqa: PTH112


def locate(
    name: str, revision: str | None, key: str = _MODEL, files: Sequence[str] = (CONFIG,)
) -> Published:
    """What `key` names, which has one of `files`. A folder comes before the Hub."""
    wanted = " or ".join(files)
    if folder := folder_of(name):
        if revision:
            raise InputError(f"model.revision: {name} is a folder, which has no revisions.")
        if not (published := Published(name, folder, key=key)).find(*files):
            raise InputError(f"{key}: the folder {folder} has no {wanted}.")
        return published
    if os.path.isfile(name):  # noqa: PTH113 - never raises
        raise InputError(f"{key}: {name} is a file. Name a folder with {CONFIG} and {WEIGHTS}.")
    name, revision = _split(name.removeprefix("hf-hub:"), revision)
    if not _REPOSITORY.fullmatch(name):
        raise InputError(f"{key}: there is no folder {name.removeprefix('local-dir:')}.")
    # One that is here already comes first, since only that can be had without the Hub.
    for each in sorted(files, key=lambda x: not isinstance(_cached(name, x, revision, key), str)):
        if file := _download(name, each, revision, key):
            return Published(name, file.parent, file.parent.name, key)
    raise InputError(
        f"{key}: there is no folder {name}, and the Hub has no such model with a {wanted}."
    )


def weights_alone(name: str, revision: str | None, file_name: str) -> tuple[Published, Path]:
    """For a model whose configuration is in its library."""
    name, revision = _split(name, revision)
    if not (file := _download(name, file_name, revision)):
        raise _without_weights(name, file_name)
    folder = file.parents[file_name.count("/")]
    return Published(name, folder, folder.name), file


def _split(name: str, revision: str | None) -> tuple[str, str | None]:
    """timm writes a revision as NAME@REVISION."""
    name, _, attached = name.partition("@")
    return name, revision or attached or None


def _without_weights(name: str, file: str) -> InputError:
    return InputError(
        f"model.id: {name} has no {file}, and no pickle is ever loaded. Save its weights as "
        "safetensors in a folder, or start from the seed with `weights: none`."
    )


def _cached(repository: str, name: str, revision: str | None, key: str) -> object:
    try:
        return huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
    except errors.HFValidationError:
        raise InputError(f"{key}: there is no folder {repository}.") from None


def _download(repository: str, name: str, revision: str | None, key: str = _MODEL) -> Path | None:
    """None only if the Hub has said that there is no such file."""
    known = _cached(repository, name, revision, key)
    if known is huggingface_hub._CACHED_NO_EXIST and re.fullmatch("[0-9a-f]{40}", revision or ""):
        return None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except errors.RevisionNotFoundError:
        key = "model.revision" if key == _MODEL else key
        raise InputError(f"{key}: {repository} has no revision {revision}.") from None
    except Exception as error:  # of the Hub, of the cache, or of whichever HTTP client it uses
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 404 and not isinstance(cause, errors.RepositoryNotFoundError):
            return None
        if isinstance(known, str):  # it falls back on the cache itself, but not if a proxy fails
            return Path(known)
        raise _failure(repository, name, revision, cause, status, key) from None


def _failure(
    repository: str,
    name: str,
    revision: str | None,
    cause: BaseException,
    status: int | None,
    key: str,
) -> MeshrunError:
    model = f"{repository} at the revision {revision}" if revision else repository
    if status in (401, 403, 404):
        return InputError(
            f"{key}: there is no folder {repository}, and the Hub does not give {model} "
            f"(HTTP {status}). Check the name. A private or gated model needs HF_TOKEN."
        )
    remedy = f"Download the model elsewhere into a folder, and set {key} to that folder."
    if huggingface_hub.is_offline_mode():
        return InputError(
            f"{key}: there is no folder {repository}, the {name} of {model} has not been "
            f"downloaded, and HF_HUB_OFFLINE is set. {remedy}"
        )
    reason = redact(str(cause)).strip().partition("\n")[0][:300] or type(cause).__name__
    return TransientError(
        f"cannot get the {name} of {model} from Hugging Face: {reason}\nTry again later. {remedy}"
    )
