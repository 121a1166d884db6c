"""Have a PyTorch model traced, in a process of its own, and keep the result."""

import json
import math
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from meshrun import models
from meshrun.cache_files import read_cached_json, write_cached_json
from meshrun.engines import ENGINES
from meshrun.errors import InputError
from meshrun.files import json_sha256, sha256_of
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.zipped import is_whole
from meshrun.launch.environment import Environment
from meshrun.launch.local import WorkerSpec, run_worker
from meshrun.models import code
from meshrun.models.torch.graph.stored import ModuleFile
from meshrun.planning.job import Job
from meshrun.progress import log

_FORMAT = 1
_IN_PYTORCH = {"torch", "torchvision", *models.LIBRARIES}
_WORKER = {
    "USE_TORCH_XLA": "0",  # transformers would import it
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # its threads would read all weights ahead
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
# What this process has had traced. A user's builder runs once a command, as it may read any file.
_files: dict[tuple[str, str, Path], Path | None] = {}


def traced_module(job: Job) -> Path | None:
    """The file with the model's graphs and initial values. None for a Keras model."""
    return file if isinstance(file := _built(job, None), Path) else None


def described_module(job: Job, most_loaded: int | None) -> dict[str, Any] | None:
    """Its file's description. A library's model with more than `most_loaded` bytes that has no
    file yet gives an outline instead, for which no weights are fetched or made."""
    found = _built(job, most_loaded if job.config.model["name"] in models.LIBRARIES else None)
    return description_of(found) if isinstance(found, Path) else found


def _built(job: Job, most_loaded: int | None) -> Path | dict[str, Any] | None:
    model, own = job.config.model, code.code_of(job.config.model["name"], job.workspace.root)
    used = code.libraries(own) if own else {model["name"]}
    if not used & _IN_PYTORCH:
        return None
    environment = _with_pytorch(job)
    libraries = sorted(used & models.LIBRARIES.keys())
    needed = ["torch", *["torchvision"] * bool(libraries), *libraries]
    if missing := [package for package in needed if package not in environment.versions]:
        if "keras" in used:
            return None
        extra = f", or the extra meshrun[{','.join(libraries) or 'torch'}]" * environment.is_own
        raise InputError(
            f"model: it is written in PyTorch, and tracing it needs {', '.join(missing)}, "
            f"whichever engine trains it. Install that: {environment.installing(missing)}{extra}."
        )
    if (folder := _folder(job)) and not folder.is_relative_to(job.workspace.root):
        model = model | {"id": str(folder)}  # the worker looks in the root, which may be a copy
    if job.resumes and (began := RunFolder(job.resumes).read_record().module):
        # A branch of the Hub may have moved since.
        model = model | ({"revision": began.hub_revision} if began.hub_revision else {})
    versions = {name: environment.versions.get(name) for name in sorted(_IN_PYTORCH)}
    request = {
        **job.model_request(),
        "model": model,
        "seed": job.config.seed,
        "cache": str(job.workspace.state("modules")),
        "code": json_sha256([code.digests(own), versions, models_digest(), folder_digest(job)]),
    }
    key = json.dumps(request), environment.python, job.workspace.root
    if key in _files and ((file := _files[key]) is None or file.exists()):
        return file
    found = _traced(request, environment.python, job.workspace.root, most_loaded)
    if not isinstance(found, dict):
        _files[key] = found
    return found


def _traced(
    arguments: dict[str, Any], python: str, root: Path, most_loaded: int | None
) -> Path | dict[str, Any] | None:
    folder, is_own = Path(arguments["cache"]), code.is_own(arguments["model"]["name"])
    index = folder / f"{json_sha256(arguments | {'cache': None})[:32]}.json"
    known = {} if is_own else read_cached_json(index, _FORMAT) or {}
    if not ("file" in known and is_whole(folder / known["file"])):
        outline = known.get("outline") if most_loaded is not None else None
        if outline and _bytes_in(outline) >= (most_loaded or 0):
            return dict(outline)
        log.info("Building the model in PyTorch, and tracing it unless that has been done.")
        spec = WorkerSpec("torch", "cpu", python, root, root, env=_WORKER)
        if not (known := run_worker("trace", arguments | {"most_loaded": most_loaded}, spec)):
            return None
        if not is_own:
            write_cached_json(index, {"version": _FORMAT, **known})
    return dict(known["outline"]) if "outline" in known else _warned_of(folder / known["file"])


def _bytes_in(outline: dict[str, Any]) -> int:
    return sum(math.prod(each["shape"]) * each["itemsize"] for each in outline["variables"])


@cache
def _warned_of(file: Path) -> Path:
    for warning in description_of(file)["warnings"]:
        log.warning("%s", warning)
    return file


@cache
def description_of(file: Path) -> dict[str, Any]:
    return ModuleFile(file).description


def _with_pytorch(job: Job) -> Environment:
    """That of the job's engine or of a PyTorch engine, if it has PyTorch; or else meshrun's own."""
    engines = [name for name in (job.config.engine, "torch", "torch_xla") if name in ENGINES]
    for environment in (job.on(name).environment() for name in engines):
        if "torch" in environment.versions:
            return environment
    return Environment.of(None, job.workspace.home)


@cache
def models_digest() -> str:
    """Of meshrun's own source for models, on which cached shapes and graphs depend."""
    return json_sha256(list(map(sha256_of, sorted(Path(models.__file__).parent.rglob("*.py")))))


def _folder(job: Job) -> Path | None:
    """The folder that `model.id` names, if it names one."""
    if job.config.model["name"] not in models.LIBRARIES:
        return None
    name = job.config.model["id"].removeprefix("local-dir:")
    with suppress(OSError):  # no path could be so long
        return folder if (folder := job.workspace.locate(name)).is_dir() else None
    return None


def folder_digest(job: Job) -> str | None:
    if not (folder := _folder(job)):
        return None
    files = sorted(x for x in folder.glob("*") if x.suffix in (".json", ".safetensors", ".py"))
    return json_sha256({file.name: sha256_of(file) for file in files}) if files else None
