"""Fetch a ResNet's pretrained weights, and store them under the model's own variable paths."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.data.text.tokenizer import BYTES, CHARACTERS
from meshrun.errors import InputError, TransientError
from meshrun.files import atomic, sha256_of
from meshrun.formats.zipped import checked_members, write_npz
from meshrun.models import LIBRARIES, code
from meshrun.models.keras import resnet
from meshrun.planning.job import Job
from meshrun.planning.modules import folder_digest, traced_module
from meshrun.planning.text_models import TextModel, local, named_tokenizer
from meshrun.privacy import redact
from meshrun.progress import log
from meshrun.sharding.plan import Plan, format_shape

_FILE = "model.safetensors"
_IN_TIMM = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


class Release(NamedTuple):
    repository: str
    commit: str
    sha256: str


IMAGENET = {
    "resnet18": Release(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "resnet50": Release(
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
}


def tokenizer_digest(job: Job) -> str | None:
    """Of one in a file or a folder. `characters` follows the data, and the Hub is not watched."""
    name, model, workspace = job.config.tokenizer, job.config.model, job.workspace
    is_models_own = model["name"] == "transformers" and name in (None, model["id"])
    place = model["id"] if is_models_own else name
    if name in (CHARACTERS, BYTES) or not (place and local(place, workspace)):
        return None
    with suppress(InputError):  # if it is needed, planning says what is wrong
        if not is_models_own:
            return named_tokenizer(place, workspace).sha256
        return own.sha256 if (own := TextModel.of(model, workspace).tokenizer(workspace)) else None
    return None


def weights_digest(job: Job) -> str | None:
    """The SHA-256 of the file that the job starts from, without fetching it."""
    model = job.config.model
    if model["name"] in LIBRARIES:
        return folder_digest(job)
    if code.is_own(model["name"]) or not model.get("weights"):
        return None
    if model["weights"] == "imagenet":
        return IMAGENET[model["name"]].sha256
    return sha256_of(_own_file(job))


def fetch_weights(job: Job, plan: Plan) -> Path | None:
    """An .npz file, named after its content: a traced module, or all but a ResNet's head."""
    with job.blame():
        if module := traced_module(job):
            return module
    if not (digest := weights_digest(job)):
        return None
    name, weights = str(job.config.model["name"]), job.config.model["weights"]
    target = job.workspace.state("weights") / name / f"{digest}.npz"
    if not _is_whole(target, plan):
        file = _published(IMAGENET[name]) if weights == "imagenet" else _own_file(job)
        with job.blame(), atomic(target) as draft:
            if sha256_of(file) != digest:
                raise InputError(
                    f"model.weights: {file} is not the published file: its checksum is wrong. "
                    "Delete it, and it will be downloaded again."
                )
            write_npz(draft, _converted(file, plan, name))
    return target


def _is_whole(file: Path, plan: Plan) -> bool:
    names = {f"{v.path}.npy" for v in plan.variables if v.path.partition("/")[0] not in resnet.HEAD}
    try:
        return names == set(checked_members(file))
    except InputError:
        return False


def _own_file(job: Job) -> Path:
    place = job.workspace.locate(job.config.model["weights"])
    if not (file := place / _FILE if place.is_dir() else place).is_file():
        with job.blame():
            raise InputError(
                f"model.weights: there is no {file}. Write imagenet, or a folder with {_FILE}."
            )
    return file


def _published(release: Release) -> Path:
    folder = release.repository.partition("/")[2]
    if mirror := os.environ.get("MESHRUN_MIRROR"):  # noqa: SIM102
        if (copy := Path(mirror, folder, _FILE).expanduser()).is_file():
            return copy
    import huggingface_hub

    log.info("Fetching the weights of %s", release.repository)
    try:
        return Path(
            huggingface_hub.hf_hub_download(release.repository, _FILE, revision=release.commit)
        )
    except Exception as error:  # of the network, of the hub, or of its cache
        reason = redact(str(error.__cause__ or error)).strip().partition("\n")[0]
        raise (InputError if huggingface_hub.is_offline_mode() else TransientError)(
            f"cannot get the weights of {release.repository} from Hugging Face: {reason}\n"
            f"Download its {_FILE} elsewhere into a folder, and set model.weights to that folder."
        ) from None


def _converted(file: Path, plan: Plan, model: str) -> Iterator[tuple[str, NDArray[Any]]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as opened:
            yield from _as_planned(opened, file, plan, model)
    except (SafetensorError, TypeError) as error:
        raise InputError(
            f"model.weights: cannot read {file} as safetensors ({error}). No pickle is ever loaded."
        ) from None


def _as_planned(
    opened: Any, file: Path, plan: Plan, model: str
) -> Iterator[tuple[str, NDArray[Any]]]:
    stored, used = {name.replace(".", "_"): name for name in opened.offset_keys()}, set()
    for variable in plan.variables:
        layer, _, kind = variable.path.partition("/")
        if layer in resnet.HEAD:
            continue
        used.add(name := f"{layer}_{_IN_TIMM[kind]}")
        value = opened.get_tensor(stored[name]) if name in stored else np.empty(0)
        value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value
        if list(value.shape) != variable.shape:
            raise InputError(
                f"model.weights: {file} is no {model} of timm's: it has no {variable.path} of "
                f"the shape {format_shape(variable.shape)}."
            )
        yield variable.path, np.ascontiguousarray(value, np.float32)
    for name in sorted(stored.keys() - used):  # a deeper ResNet has all of these, and more
        if not (name.startswith("fc_") or name.endswith("num_batches_tracked")):
            raise InputError(f"model.weights: {file} is no {model} of timm's: it also has {name}.")
