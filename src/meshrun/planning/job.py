"""Read an experiment, and find every mistake in it that needs neither data nor hardware."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from meshrun.config.experiment import AUTO, Experiment
from meshrun.config.overrides import Overrides, apply, as_mapping
from meshrun.config.params import Params, blame
from meshrun.config.workspace import PARAMS, Workspace
from meshrun.data.dataset import Dataset, dataset_in
from meshrun.data.sources.source import Profile
from meshrun.engines import ENGINES
from meshrun.errors import InputError, unknown
from meshrun.formats.record import Origin
from meshrun.formats.run_folder import RunFolder
from meshrun.launch.environment import Environment
from meshrun.models import with_defaults
from meshrun.models.code import Code, code_of
from meshrun.planning.text import Tokenised, check_not_text, saved_in, tokenised


@dataclass(frozen=True)
class Job:
    """An entry under `experiments`, with its overrides applied."""

    name: str
    config: Experiment
    overrides: dict[str, Any]
    dataset: Dataset
    # params.yaml as it was read, so that editing it does not change a comparison halfway.
    params: Params = field(default_factory=Params, repr=False, compare=False)
    layers: tuple[dict[str, Any], ...] = field(default=(), repr=False, compare=False)
    # Set by `resumed`: the run's folder, and `config` before its batch and schedule were fixed.
    resumes: Path | None = None
    asked: Experiment | None = field(default=None, repr=False, compare=False)
    # The entry with `layers` applied, before it was checked and given its defaults.
    fields: Any = field(default=None, repr=False, compare=False)
    environments: dict[str | None, Environment] = field(
        default_factory=dict, repr=False, compare=False
    )
    # What each `init_from` stood for when it was first looked up.
    origins: dict[str, Origin] = field(default_factory=dict, repr=False, compare=False)

    def varied(self, overrides: Mapping[str, Any]) -> "Job":
        """A variant of this job, as a study makes them. params.yaml is not read again."""
        layers = (*self.layers, dict(overrides))
        job = _job(self.workspace, self.params, self.name, self.fields, layers, self.dataset)
        return replace(job, environments=self.environments, origins=self.origins)

    def environment(self) -> Environment:
        """Where its engine's workers run. Each interpreter is asked once for all variants."""
        if (python := self.config.python_for(self.config.engine)) not in self.environments:
            with self.blame():
                self.environments[python] = Environment.of(python, self.workspace.home)
        return self.environments[python]

    def on(self, engine: str) -> "Job":
        return replace(self, config=self.config.model_copy(update={"engine": engine}))

    def knowing(self, profile: Profile) -> "Job":
        return replace(self, dataset=replace(self.dataset, profile=profile))

    @property
    def profile(self) -> Profile:
        profile = self.dataset.profile
        assert profile, "`knowing` comes first"
        if not (text := self.text):
            return profile
        task, rows = text.task, len(text.tokens.rows("train", text.task.context))
        outputs = task.vocabulary if task.is_language_model else profile.classes
        return Profile((task.context,), outputs, rows, profile.text)

    @property
    def text(self) -> Tokenised | None:
        """None for images. Its text is tokenised, unless that has been done."""
        profile = self.dataset.profile
        assert profile, "`knowing` comes first"
        with self.blame():
            if not profile.text:
                check_not_text(self.config)
                return None
            # A branch of the Hub may have moved since the run began.
            own = saved_in(RunFolder(self.resumes)) if self.resumes else None
            return tokenised(self.config, profile.text, self.workspace, own)

    def model_request(self) -> dict[str, Any]:
        """What a worker builds the model from."""
        request = {"shape": self.profile.input_shape, "classes": self.profile.classes}
        text = {"text": self.text.task.to_json()} if self.text else {}
        return {"model": self.config.model, **request, **text}

    def code(self) -> Code:
        """The files of the user's own model, as they are now."""
        with self.blame():
            return code_of(self.config.model["name"], self.workspace.root)

    @property
    def workspace(self) -> Workspace:
        return self.dataset.workspace

    def blame(self) -> AbstractContextManager[None]:
        """Prefix this experiment's location to the block's errors, which start with a key."""
        return blame(f"{_origin(self.overrides)}: experiments.{self.name}", ".")

    def without_origin(self, error: object) -> str:
        """The message without that prefix, for a table whose rows are all this experiment's."""
        return re.sub(
            rf"^{PARAMS}( with overrides)?: experiments\.{self.name}(\.|: )", "", str(error)
        )


def load(name: str, overrides: Overrides = None, workspace: Workspace | None = None) -> Job:
    """`overrides` maps dotted keys of the experiment to values, or lists `KEY=VALUE` texts."""
    workspace = workspace or Workspace.find()
    params = Params.read(workspace)
    return _job(workspace, params, name, params.experiments.get(name), (as_mapping(overrides),))


def _job(
    workspace: Workspace,
    params: Params,
    name: str,
    fields: Any,
    layers: tuple[dict[str, Any], ...],
    dataset: Dataset | None = None,
) -> Job:
    """`fields` has all of `layers` but the last applied already."""
    changes = {key: value for layer in layers for key, value in layer.items()}
    with blame(_origin(changes)):
        if name not in params.experiments:
            raise InputError(unknown("experiment", name, params.experiments))
        fields = apply(fields, layers[-1]) if isinstance(fields, Mapping) else fields
        config = Experiment.parse(fields, f"experiments.{name}")
        if not dataset or dataset.name != config.dataset:
            dataset = dataset_in(workspace, params, config.dataset, f"experiments.{name}.dataset: ")
        with blame(f"experiments.{name}", "."):
            if config.engine not in (*ENGINES, AUTO):
                raise InputError(f"engine: {unknown('engine', config.engine, [*ENGINES, AUTO])}")
            for engine in config.python if isinstance(config.python, dict) else ():
                if engine not in ENGINES:
                    raise InputError(f"python: {unknown('engine', engine, ENGINES)}")
            config = config.model_copy(update={"model": with_defaults(config.model)})
            code_of(config.model["name"], workspace.root)
    return Job(name, config, changes, dataset, params, layers, fields=fields)


def _origin(overrides: dict[str, Any]) -> str:
    return f"{PARAMS} with overrides" if overrides else PARAMS
