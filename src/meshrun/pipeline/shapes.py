"""A model's shapes. Only Keras knows them, and it takes seconds to load, so its answer is kept."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from meshrun import models
from meshrun.files import write_json
from meshrun.launch.local import run_worker
from meshrun.pipeline.detection import installed_version
from meshrun.pipeline.job import Job
from meshrun.sharding.plan import Variable


class Shapes(NamedTuple):
    variables: list[Variable]
    activation_bytes: int  # what one example leaves for the backward pass, at the least


def shapes(job: Job) -> Shapes:
    outline = job.dataset.source.outline()
    question = {
        "model": job.config.model,
        "image_shape": outline.image_shape,
        "classes": len(outline.classes),
    }
    digest = hashlib.sha256(json.dumps([question, installed_version("keras")]).encode())
    for source in sorted(Path(models.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    cached = job.workspace.state("shapes") / f"{digest.hexdigest()}.json"
    if not cached.exists():
        # Shapes are the same on every engine, and JAX is always here and loads fastest.
        write_json(cached, run_worker("describe", question, engine="jax", accelerator="cpu"))
    answer = json.loads(cached.read_bytes())
    return Shapes([Variable(**each) for each in answer["variables"]], answer["activation_bytes"])
