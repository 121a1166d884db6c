"""The training loop without a worker, which saves each test its seconds of starting."""

from dataclasses import replace

import meshrun
from meshrun.data.sources.source import Profile
from meshrun.engines.jax import JaxEngine
from meshrun.files import write_json
from meshrun.formats.run_folder import RunFolder
from meshrun.models.keras import factory
from meshrun.planning.layouts import fitting_layouts
from meshrun.planning.plans import PlannedJob
from meshrun.runs.provenance import describe_run
from meshrun.sharding import rules
from meshrun.sharding.plan import Variable
from meshrun.training.components import RunData, components_for
from meshrun.training.heartbeat import Heartbeat
from meshrun.training.loop import Trainer


def train_here(job, data, path, engine=JaxEngine, features=None, checkpoint=None):
    hardware, config = meshrun.detect_hardware(), job.config
    job = job.knowing(Profile.of(data))
    task, tokens = (job.text.task, job.text.tokens.folder) if job.text else (None, None)
    described = factory.describe(config.model, *job.profile[:2], task)
    variables = [Variable(**each) for each in described["variables"]]
    layouts = fitting_layouts(job, hardware)
    plan = rules.resolve(layouts, config.sharding, variables, config.optimizer.slots)
    plan = replace(plan, averaged=bool(config.average))
    folder, started = RunFolder(path), engine(plan)
    record = describe_run(PlannedJob(job, hardware, plan), data, {})
    write_json(folder.record, record.to_json())
    write_json(folder.plan, plan.to_json())
    fields = RunData(record, data, tokens)
    components = components_for(started, plan, record, fields, folder.events, None, features)
    Trainer(started, plan, record.settings, components).train(folder, Heartbeat(), checkpoint)
    return folder.path
