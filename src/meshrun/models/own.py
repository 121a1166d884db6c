"""Run a user's own model code in this worker, and report errors with the user's source lines."""

import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from meshrun.errors import InputError, unknown
from meshrun.formats.text_task import TextTask
from meshrun.models import freezing
from meshrun.models.code import is_own, modules_in

folder: Path | None = None  # the workspace, or a run's copy of its code; set once a process


def _import(module: str) -> ModuleType:
    """The folder joins the search path only now, so that it shadows nothing that Keras loads."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        # Python would miss an edit that keeps a file's size and comes within the same second.
        sys.dont_write_bytecode = True
    return importlib.import_module(module)


def _function(name: str) -> Callable[..., Any]:
    module_name, _, function = name.partition(":")
    module, file = _import(module_name), f"{module_name.replace('.', '/')}.py"
    if not own_name(getattr(module, "__file__", None) or "/"):
        raise InputError(f"model.name: {module_name} is also a library's name. Rename {file}.")
    if not callable(build := getattr(module, function, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"model.name: {file} has an {unknown('function', function, functions)}")
    return cast(Callable[..., Any], build)


def _takes(build: Callable[..., Any], key: str) -> bool:
    try:
        inspect.signature(build).bind_partial(**{key: None})
    except TypeError:
        return False
    return True


def builder(
    model: Mapping[str, Any], text: TextTask | None = None
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function that the experiment's `model` names, and its arguments.

    For text, one that has the parameter `vocabulary` or `pad_id` is given that.
    """
    name, arguments = model["name"], {key: value for key, value in model.items() if key != "name"}
    build, function = _function(name), name.partition(":")[2]
    for key in arguments.keys() & freezing.KEYS:
        if not _takes(build, key):
            del arguments[key]
    for key in {"vocabulary", "pad_id"} & inspect.signature(build).parameters.keys():
        arguments = {key: getattr(text, key)} | arguments if text else arguments
    try:
        inspect.signature(build).bind((), 0, **arguments)
    except TypeError as error:
        raise InputError(
            f"model: {name} is called as {function}(input_shape, num_classes"
            f"{''.join(f', {key}=...' for key in arguments)}), which does not fit "
            f"{function}{inspect.signature(build)}: {error}."
        ) from None
    return build, arguments


def ours(model: Mapping[str, Any]) -> dict[str, Any]:
    """`freeze` and `lora`, unless the user's builder has an argument of that name."""
    build = _function(model["name"]) if is_own(model["name"]) else None
    asked = (key for key in freezing.KEYS if key in model)
    return {key: model[key] for key in asked if not (build and _takes(build, key))}


def is_users(module: object) -> bool:
    return bool(own_name(getattr(module, "__dict__", {}).get("__file__") or "/"))


def import_all() -> list[BaseException]:
    """Import a run's copy of the code. Errors are returned: a failing script may not be needed."""
    errors: list[BaseException] = []
    for module in modules_in(folder) if folder else []:
        try:
            _import(module)
        except (Exception, SystemExit) as error:
            errors.append(error)
    return errors


def custom_objects() -> dict[str, Any]:
    """The classes and functions of the user's modules, which Keras needs to load a model."""
    return {
        name: value
        for module in (list(sys.modules.values()) if folder else [])
        if is_users(module)
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    }


def explain(error: BaseException) -> str | None:
    """The error with the user's own lines that led to it; None if there are none."""
    lines = [
        f"\n  {file}, line {frame.lineno}, in {frame.name}\n    {frame.line}"
        for frame in traceback.extract_tb(error.__traceback__)
        if (file := own_name(frame.filename))
    ]
    if not lines:
        cause = error.__cause__ or error.__context__
        return explain(cause) if cause else None
    reason = f"{type(error).__name__}: {one_line(error)}"
    if "in a stateless scope" in reason:
        reason = (
            "a builder may make variables only in a layer's `build`. Leave out `compile` and the "
            "optimizer, which params.yaml sets, and load a model with compile=False."
        )
    return f"model: {reason}{''.join(lines[-5:])}"


def one_line(error: BaseException) -> str:
    """Keras's message on one line, without its colours."""
    return " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())


def own_name(file: str) -> str | None:
    """A workspace may hold a virtual environment, or meshrun's own source."""
    path, package = Path(file), Path(__file__).parents[1]
    if not (folder and path.is_relative_to(folder)) or path.is_relative_to(package):
        return None
    name = path.relative_to(folder)
    return None if "site-packages" in name.parts else name.as_posix()
