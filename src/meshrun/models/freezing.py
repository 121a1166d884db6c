"""Which variables `freeze` and `lora` leave unchanged, for any kind of model."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from meshrun.errors import InputError, some, unknown

KEYS = ("freeze", "lora")
TRANSPOSED = "transposed"  # marks a module's weight whose outputs are its last axis, as in GPT-2
_MOST_RANK = 4096


def check(model: Mapping[str, Any]) -> None:
    if not isinstance(freeze := model.get("freeze", False), bool):
        _check_pattern("model.freeze", freeze, "true or false, or a regular expression")
    if (lora := model.get("lora")) is None:
        return
    if not isinstance(lora, Mapping):
        raise InputError("model.lora: should be a map, such as {rank: 8, match: qkv}.")
    for key in lora.keys() - {"rank", "match", "alpha"}:
        raise InputError(f"model.lora.{key}: {unknown('key', key, ['rank', 'match', 'alpha'])}")
    _check_pattern("model.lora.match", lora.get("match"), "a regular expression")
    if type(rank := lora.get("rank")) is not int or not 1 <= rank <= _MOST_RANK:
        raise InputError(f"model.lora.rank: should be a whole number from 1 to {_MOST_RANK}.")
    if type(alpha := lora.get("alpha", rank)) not in (int, float) or not 0 < alpha < math.inf:
        raise InputError("model.lora.alpha: should be a number above 0.")


def _check_pattern(key: str, pattern: Any, wanted: str) -> None:
    try:
        if not (isinstance(pattern, str) and pattern):
            raise re.error(f"got {pattern!r:.200}")
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"{key}: should be {wanted}; {error}.") from None


def choose(
    model: Mapping[str, Any], ranks: Mapping[str, int], new: Collection[str], last: Collection[str]
) -> tuple[set[str], list[str]]:
    """The paths to freeze, and those that get an adapter, of the variables that `ranks` has.

    `new` are those of a head that was made for these classes, and `last` those of the last layer.
    """
    check(model)
    freeze, lora, adapted = model.get("freeze"), model.get("lora"), []
    if isinstance(freeze, str):
        frozen = set(matching("model.freeze", freeze, ranks))
    elif freeze:
        frozen = set(ranks) - set(new or last)
    else:
        frozen = set(ranks) - set(new) if lora else set()
    if lora:
        matrices = [path for path, rank in ranks.items() if rank > 1 and path not in new]
        adapted = matching("model.lora.match", lora["match"], matrices)
    elif ranks and frozen == set(ranks):
        raise InputError("model.freeze: it leaves nothing to train.")
    return frozen - set(adapted), adapted


def matching(key: str, pattern: str, paths: Collection[str]) -> list[str]:
    if not (found := [path for path in paths if re.search(pattern, path)]):
        raise InputError(f"{key}: it matches none of {some(list(paths), 30)}.")
    return found


def adapter_paths(path: str) -> tuple[str, str]:
    """A weight W is used as W + B A alpha / rank. These are the paths of A and B."""
    return f"{path}.lora_A", f"{path}.lora_B"


def is_adapter(path: str) -> bool:
    return path.endswith(adapter_paths(""))


def with_adapters(
    variables: Sequence[Mapping[str, Any]], adapted: Collection[str], lora: Any, output_axis: int
) -> list[Mapping[str, Any]]:
    """The variables as the plan has them. The adapters come last."""
    adapters = []
    for variable in (each for each in variables if each["path"] in adapted):
        outputs = variable["shape"][-1 if variable.get(TRANSPOSED) else output_axis]
        shapes = [lora["rank"], math.prod(variable["shape"]) // outputs], [outputs, lora["rank"]]
        for path, shape in zip(adapter_paths(variable["path"]), shapes, strict=True):
            adapters.append({**variable, "path": path, "shape": shape})
    planned = [{**v, "trainable": False} if v["path"] in adapted else v for v in variables]
    return [{key: v[key] for key in v if key != TRANSPOSED} for v in (*planned, *adapters)]
