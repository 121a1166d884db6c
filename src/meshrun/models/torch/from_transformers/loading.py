"""What models of images and of text share: the configuration, the weights, and what is exported."""

import copy
import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D

from meshrun.errors import InputError, MeshrunError, unknown
from meshrun.models import own
from meshrun.models.torch import built, hub, storage

_INDEX = f"{hub.WEIGHTS}.index.json"
_OF_THE_CLASSES = ("num_labels", "id2label", "label2id", "problem_type")
_ADAPTABLE = torch.nn.Linear, torch.nn.Conv2d, Conv1D


class Loader:
    """Makes modules of an experiment's `model`. `auto` is an AutoModel class, `noun` its kind."""

    def __init__(self, model: Mapping[str, Any], auto: Any, noun: str) -> None:
        self._model, self._auto, self._noun = model, auto, noun
        self.source = source = hub.locate(model["id"], model.get("revision"))
        self._trusted = {"trust_remote_code": model.get("trust_remote_code", False)}
        self.place = {"pretrained_model_name_or_path": str(source.folder), **self._trusted}
        if source.commit and model.get("trust_remote_code"):  # only transformers knows which code
            self.place |= {"pretrained_model_name_or_path": source.name, "revision": source.commit}

    @contextmanager
    def explained(self, *, as_published: bool = False) -> Iterator[None]:
        """With `as_published`, a failure is not the fault of `model.config`."""
        name = self._model["id"]
        try:
            yield
        except MeshrunError:
            raise
        except SafetensorError as error:
            raise InputError(f"model.id: the weights of {name} are damaged: {error}.") from None
        except Exception as error:  # a model's constructor checks its arguments in any way
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"model.id: {name} brings code of its own. If you trust it, set "
                    "model.trust_remote_code to true, and it will run on this machine."
                ) from None
            if "Unrecognized configuration class" in str(error):
                raise InputError(f"model.id: transformers has no {self._noun} of {name}.") from None
            key = "config" if self._model.get("config") and not as_published else "id"
            raise InputError(
                f"model.{key}: transformers cannot build {name}. "
                f"{type(error).__name__}: {own.one_line(error):.400}"
            ) from None

    def published(self) -> Any:
        """The configuration as it was published."""
        if "pretrained_cfg" in self.source.read(hub.CONFIG):
            raise InputError(
                f"model.id: {self.source.name} is a model of timm's. Write `name: timm`."
            )
        with self.explained(as_published=True):
            return AutoConfig.from_pretrained(**self.place)

    def config(self, published: Any, classes: int | None, defaults: Mapping[str, Any] = {}) -> Any:
        """The experiment's. `defaults` replace published values, and `model.config` both."""
        stored, changes = self.source.read(hub.CONFIG), self._model.get("config", {})
        for key in sorted(changes.keys() & _OF_THE_CLASSES):
            raise InputError(
                f"model.config.{key}: the data set's classes decide this. Leave it out."
            )
        stored = {key: value for key, value in stored.items() if key not in _OF_THE_CLASSES}
        for each in (defaults, changes):
            stored = _changed(stored, each, published, "model.config")
        with self.explained():  # made anew, so that what is derived from a changed key follows it
            config = type(published).from_dict(
                stored | ({"num_labels": classes} if classes else {})
            )
        config.architectures = config.architectures or []  # None fails where a family has several
        config.name_or_path = published.name_or_path  # where its own code is looked for
        return config

    def from_seed(self, config: Any) -> Any:
        with self.explained():
            return storage.runnable(
                self._auto.from_config(config, dtype=torch.float32, **self._trusted)
            )

    def pretrained(self, config: Any) -> tuple[Any, list[str]]:
        """The module, and the tensors for which the files have no values."""
        if not storage.has_values.get():
            return self.from_seed(config), []
        source = self.source
        with self.explained():
            if source.weights(hub.WEIGHTS, _INDEX).name == _INDEX:
                for shard in sorted(set(source.read(_INDEX)["weight_map"].values())):
                    if not shard.endswith(".safetensors"):
                        raise InputError(
                            f"model.id: {source.name} keeps weights in {shard}, a pickle."
                        )
                    source.weights(shard)
            module, report = self._auto.from_pretrained(
                **self.place,
                config=config,
                dtype=torch.float32,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        fresh = {*report["missing_keys"], *(path for path, *_ in report["mismatched_keys"])}
        if all(path in fresh for path, x in module.named_parameters() if x.ndim > 1):
            raise InputError(
                f"model: none of the weights of {source.name} fit this configuration. "
                "To start from the seed, add `weights: none`."
            )
        return module, sorted(fresh)

    def head(self, module: Any, fresh: Sequence[str]) -> list[str]:
        """The layers whose size depends on the classes, and new ones beside the pretrained body."""
        config, parameters = copy.deepcopy(module.config), dict(module.named_parameters())
        config.num_labels += 1
        with self.explained(), torch.device("meta"):
            shapes = {path: x.shape for path, x in type(module)(config).named_parameters()}
        head = [
            p.rpartition(".")[0] for p, x in parameters.items() if x.shape != shapes.get(p, x.shape)
        ]
        for name, _ in module.named_children():
            paths = {path for path in parameters if path.startswith(f"{name}.")}
            head += [name] if paths and paths <= set(fresh) else []
        return sorted({x for x in head if not any(x.startswith(f"{other}.") for other in head)})


def _changed(
    stored: Mapping[str, Any], changes: Mapping[str, Any], config: Any, where: str
) -> dict[str, Any]:
    result = dict(stored)
    for key, value in changes.items():
        if not hasattr(config, key):
            raise InputError(f"{where}.{key}: {unknown('key', key, config.to_dict())}")
        part, key = getattr(config, key), config.attribute_map.get(key, key)
        if isinstance(part, transformers.PreTrainedConfig) and isinstance(value, Mapping):
            value = _changed(stored.get(key) or {}, value, part, f"{where}.{key}")
            result.pop(f"{key}_dict", None)  # older files repeat it there, and that would count
        result[key] = value
    return result


def for_export(
    module: Any, fresh: Sequence[str], example: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json, and all else that it takes to write the model's folder without PyTorch."""
    config, code = copy.deepcopy(module.config), dict[str, str]()
    config.architectures, config.dtype = [type(module).__name__], torch.float32
    with tempfile.TemporaryDirectory() as folder:
        for each in (module, config):
            if not type(each).__module__.startswith("transformers."):
                files = custom_object_save(each, folder, config)
                code |= {Path(file).name: Path(file).read_text("utf-8") for file in files}
    # Files keep the names of transformers 4, which other tools read too.
    state = module.state_dict()
    names = {id(tensor): name for name, tensor in revert_weight_conversion(module, state).items()}
    return json.loads(config.to_json_string()), {
        "versions": {"transformers": transformers.__version__},
        "code": code,
        "names": {key: names[id(x)] for key, x in state.items() if names.get(id(x), key) != key},
        "fresh": list(fresh),
        "adaptable": _adaptable(module, example) if storage.has_values.get() else [],
    }


def _adaptable(module: Any, example: Any) -> list[str]:
    """The weights for which a peft adapter works: of plain layers, which are called as such.

    One that another layer shares is left out, since peft would change only one of its uses.
    """
    uses = Counter(id(x) for _, x in module.named_parameters(remove_duplicate=False))
    trial, called = built.stand_in(module), set[str]()
    for path, layer in trial.named_modules():
        if (
            type(layer) in _ADAPTABLE
            and getattr(layer, "groups", 1) == 1
            and uses[id(layer.weight)] == 1
        ):
            layer.register_forward_hook(lambda *_, path=path: called.add(f"{path}.weight"))
    with torch.no_grad():
        trial(example)
    return sorted(called)
