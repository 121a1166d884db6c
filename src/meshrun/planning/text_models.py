"""What planning reads of a transformers model and of a published tokenizer, without PyTorch."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from meshrun.cache_files import read_cached, write_cached
from meshrun.config.workspace import Workspace
from meshrun.data.text.encoding import DEFINITION
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.errors import InputError
from meshrun.files import json_sha256

if TYPE_CHECKING:
    from meshrun.models.torch.hub import Published

_FORMAT = 1
_TOKENIZER_FILES = (DEFINITION, "vocab.txt", "vocab.json")
_POSITIONS = ("n_positions", "max_position_embeddings", "max_seq_len")
# These number their positions from the padding's id + 1.
_AFTER_PADDING = (
    *("camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet", "roberta"),
    *("roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
)


class Limit(NamedTuple):
    value: int
    key: str  # of the model's configuration
    origin: str  # where it is set, in words


@dataclass(frozen=True)
class TextModel:
    id: str
    files: "Published"
    stored: dict[str, Any]  # its config.json
    changes: dict[str, Any]  # `model.config`
    is_pretrained: bool

    @classmethod
    def of(cls, model: dict[str, Any], workspace: Workspace) -> "TextModel":
        from meshrun.models.torch import hub

        place = local(model["id"], workspace) or model["id"]
        files = hub.locate(str(place), model.get("revision"))
        stored, changes = files.read(hub.CONFIG), model.get("config", {})
        stored, changes = (each | _of_text(each) for each in (stored, changes))
        return cls(model["id"], files, stored, changes, model.get("weights") != "none")

    @property
    def config(self) -> dict[str, Any]:
        return self.stored | self.changes

    @property
    def takes_only_images(self) -> bool:
        of_images = self.stored.keys() & {"image_size", "num_channels", "pretrained_cfg"}
        return bool(of_images) and "vocab_size" not in self.stored

    @property
    def vocabulary(self) -> Limit | None:
        return self._limit("vocab_size")

    @property
    def context(self) -> Limit | None:
        limit = self._limit(*_POSITIONS)
        if not limit or self.config.get("model_type") not in _AFTER_PADDING:
            return limit
        padding = self.config.get("pad_token_id")
        unused = padding + 1 if type(padding) is int else 2
        origin = f"{limit.origin}, of which it leaves {unused} unused"
        return Limit(limit.value - unused, limit.key, origin)

    def _limit(self, *aliases: str) -> Limit | None:
        file = (
            f"the config.json of {self.id}"
            if self.files.commit
            else self.files.folder / "config.json"
        )
        for config, where in ((self.changes, "model.config"), (self.stored, file)):
            for key in aliases:
                if type(value := config.get(key)) is int and value > 0:
                    return Limit(value, key, f"{key} is {value:,} in {where}")
        return None

    def tokenizer(self, workspace: Workspace) -> Tokenizer | None:
        return _read(self.id, self.files._replace(key="tokenizer"), workspace)


def _of_text(config: dict[str, Any]) -> dict[str, Any]:
    """A model of several kinds of input has the settings for text in a section."""
    return section if isinstance(section := config.get("text_config"), dict) else {}


def local(name: str, workspace: Workspace) -> Path | None:
    """The file or folder of that name, if there is one."""
    try:
        path = workspace.locate(name.removeprefix("local-dir:"))
    except OSError:  # no path could be so long
        return None
    return path if os.path.exists(path) else None  # noqa: PTH110 - never raises


def named_tokenizer(name: str, workspace: Workspace) -> Tokenizer:
    """That of a repository of the Hub, a folder, or a file."""
    from meshrun.models.torch import hub

    if (place := local(name, workspace)) and place.is_file():
        from meshrun.data.text.published_tokenizer import read_published

        beside = hub.Published(name, place.parent).find
        found = read_published(name, lambda file: place if file == DEFINITION else beside(file))
    else:
        files = hub.locate(str(place or name), None, "tokenizer", _TOKENIZER_FILES)
        found = _read(name, files, workspace)
    if not found:
        raise without_tokenizer(name)
    return found


def without_tokenizer(name: str) -> InputError:
    return InputError(
        f"tokenizer: {name} has no {DEFINITION}, vocab.txt, or vocab.json with merges.txt. "
        "transformers' `save_pretrained` writes the first. Or name another tokenizer: "
        "characters, bytes, a repository of the Hub, or a folder."
    )


def _read(name: str, files: "Published", workspace: Workspace) -> Tokenizer | None:
    """What a commit of the Hub gave is kept, since only the Hub knows which files it lacks."""
    key = json_sha256([_FORMAT, name, files.commit])[:32]
    kept = workspace.state("tokens") / "tokenizers" / key
    if files.commit and (stored := read_cached(kept)):
        return Tokenizer(*parts) if (parts := json.loads(stored)) else None
    from meshrun.data.text.published_tokenizer import read_published

    found = read_published(name, files.find)
    if files.commit:
        write_cached(kept, json.dumps(found and [found.definition, found.settings]).encode())
    return found
