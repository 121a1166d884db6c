"""A model's shapes. Only Keras knows them, and it takes seconds to load, so its answer is kept."""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from meshrun import models
from meshrun.engines import ENGINES
from meshrun.errors import InputError
from meshrun.files import write_json
from meshrun.launch.environment import Environment
from meshrun.launch.local import run_worker
from meshrun.models import code
from meshrun.pipeline.detection import installed_version
from meshrun.pipeline.job import Job
from meshrun.sharding.plan import Variable


class Shapes(NamedTuple):
    variables: list[Variable]
    activation_bytes: int  # what one example leaves for the backward pass, at the least


def shapes(job: Job) -> Shapes:
    question = {
        "model": job.config.model,
        "image_shape": job.profile.image_shape,
        "classes": job.profile.classes,
    }
    own = code.digests(code.code_of(job.config.model["name"], job.workspace.root))
    # Shapes are the same on every engine, and JAX is always here and loads fastest. But a user's
    # own code may import what only the workers' environment has.
    engine, python = _workers(job) if own else ("jax", sys.executable)
    facts = [question, installed_version("keras"), *([own, engine, python] if own else [])]
    digest = hashlib.sha256(json.dumps(facts).encode())
    for source in sorted(Path(models.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    cached = job.workspace.state("shapes") / f"{digest.hexdigest()}.json"
    if not cached.exists():
        root = job.workspace.root
        where: Any = {"python": python, "code": root if own else None, "cwd": root}
        write_json(
            cached, run_worker("describe", question, engine=engine, accelerator="cpu", **where)
        )
    answer = json.loads(cached.read_bytes())
    return Shapes([Variable(**each) for each in answer["variables"]], answer["activation_bytes"])


def _workers(job: Job) -> tuple[str, str]:
    """The job's engine and interpreter, unless it is being planned for another machine."""
    engine = job.config.engine
    with suppress(InputError):
        environment = Environment.of(job.config.python_for(engine), job.workspace.home)
        if environment.provider(ENGINES[engine].needs):
            return engine, environment.python
    return "jax", sys.executable
