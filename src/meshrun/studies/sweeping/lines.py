"""The lines of params.yaml that make an experiment what a job is."""

import io
from collections.abc import Mapping

from ruamel.yaml import YAML

from meshrun.planning.job import Job


def lines_for(job: Job) -> list[str]:
    """One for each key that its overrides changed. A key that they dropped becomes null."""
    written = job.params.experiments[job.name]
    assert isinstance(written, Mapping)
    keys = [key.partition(".")[0] for key in job.overrides] + list(
        written.keys() - job.fields.keys()
    )
    values = {key: job.fields.get(key) for key in keys}
    if origin := job.origins.get(job.config.init_from or ""):
        values["init_from"] = origin.reference  # `latest` would now be a trial
    return [f"{key}: {_flow_style(value)}" for key, value in values.items()]


def _flow_style(value: object) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style, yaml.width = True, 1 << 20
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump([value], text := io.StringIO())
    return text.getvalue().strip()[1:-1]
