"""A model's shapes. Only Keras knows them, and it takes seconds to load, so they are cached."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from meshrun.cache_files import read_cached_json, write_cached_json
from meshrun.config.experiment import AUTO
from meshrun.config.workspace import Workspace
from meshrun.engines import ENGINES
from meshrun.errors import InputError
from meshrun.files import json_sha256
from meshrun.launch.local import WorkerSpec, run_worker
from meshrun.models import code, freezing
from meshrun.models.footprint import Footprint
from meshrun.planning.detection import installed_version
from meshrun.planning.job import Job
from meshrun.planning.modules import described_module, models_digest
from meshrun.sharding.plan import Variable

_FORMAT = 1


class Shapes(NamedTuple):
    variables: list[Variable]
    footprint: Footprint
    is_outline: bool = False  # the weights may yet show that some layers are new, and so train


def shapes(job: Job, most_loaded: int | None = None) -> Shapes:
    """No weights of timm or transformers are loaded if they have over `most_loaded` bytes."""
    if module := described_module(job, most_loaded):
        return _of_module(module, job.config.engine)
    request = job.model_request()
    if own := code.digests(code.code_of(job.config.model["name"], job.workspace.root)):
        answer = _of_own_model(json.dumps([request, own]), job.workspace.root, *keras_workers(job))
    else:
        answer = _of_built_in(request, job.workspace)
    variables = [Variable(**each) for each in answer["variables"]]
    return Shapes(variables, Footprint.from_json(answer["footprint"]))


def _of_module(module: Mapping[str, Any], engine: str) -> Shapes:
    if module["only_in_pytorch"] and engine in ("jax", "tensorflow"):
        raise InputError(
            f"model: {module['only_in_pytorch']}, which meshrun cannot translate for {engine}. "
            "The engine torch can run it: set engine=torch."
        )
    variables = freezing.with_adapters(module["variables"], module["adapted"], module["lora"], 0)
    footprint = Footprint.from_json(module["footprint"])
    return Shapes([Variable(**each) for each in variables], footprint, "graphs" not in module)


def _of_built_in(request: dict[str, Any], workspace: Workspace) -> Any:
    digest = json_sha256([request, installed_version("keras"), models_digest()])
    cached = workspace.state("shapes") / f"{digest}.json"
    if not (answer := read_cached_json(cached, _FORMAT)):
        # Shapes are the same on every engine, and JAX is always here and loads fastest.
        answer = {"version": _FORMAT, **run_worker("describe", request, WorkerSpec("jax"))}
        write_cached_json(cached, answer)
    return answer


@cache
def _of_own_model(request_and_code: str, root: Path, engine: str, python: str) -> Any:
    """Not cached on disk, since a builder may read any file. It may also import what only the
    workers' environment has."""
    request = json.loads(request_and_code)[0]
    return run_worker("describe", request, WorkerSpec(engine, "cpu", python, root, root))


def keras_workers(job: Job) -> tuple[str, str]:
    """The job's engine and interpreter, unless it is being planned for another machine."""
    engine = job.config.engine
    with suppress(InputError):
        if engine != AUTO and job.environment().provider(ENGINES[engine].needs):
            return engine, job.environment().python
    return "jax", sys.executable
